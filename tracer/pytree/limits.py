"""How large a tree may be."""

MAX_DEPTH = 10_000
MAX_NODES = 10_000_000


class TreeLimitError(ValueError, RecursionError):
    """A tree is too deep or too large. It is also a RecursionError, which is what torch raises on a deep tree."""

"""What earlier recordings of a function teach the next: which sizes, numbers and objects keep changing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

_MOST_PATHS = 200_000


class History:
    """The last value seen at each path, and the paths that have had more than one. It holds none of the objects."""

    def __init__(self) -> None:
        self.failed_checks: set[tuple[str, int]] = set()  # By file and line.
        self._last: dict[Hashable, Hashable] = {}
        self._varied: set[Hashable] = set()
        self._shapes: dict[Hashable, tuple[int, ...]] = {}
        self._varied_dims: defaultdict[Hashable, set[int]] = defaultdict(set)

    def varies(self, path: Hashable, token: Hashable) -> bool:
        """Note what is at `path` now, and tell whether something else has been there."""
        if self._last.setdefault(path, token) != token:
            self._varied.add(path)
        elif len(self._last) > _MOST_PATHS:
            self._last.clear()
        return path in self._varied

    def varying_dims(self, path: int, shape: tuple[int, ...]) -> list[int]:
        """The dimensions to read at run time. One that stays at 1, as when decoding, is worth its own trace."""
        key = path, len(shape)
        last, self._shapes[key] = self._shapes.get(key, shape), shape
        if 0 in shape or (last == shape and key not in self._varied_dims):
            return []
        varied = self._varied_dims[key]
        dims = [dim for dim, size in enumerate(shape) if size != last[dim] or (dim in varied and size != 1)]
        varied.update(dims)
        return dims

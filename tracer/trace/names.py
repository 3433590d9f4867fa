"""The one owner of the names in a piece of generated source."""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

_NOT_A_NAME = re.compile(r"[^0-9A-Za-z_]+")
_LONGEST = 60


class Names:
    """Hands out distinct identifiers, and keeps the objects that some of them stand for."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.bound: dict[str, Any] = {}
        self._taken = {*keyword.kwlist, "_", "__debug__", "__builtins__", "__name__", *reserved}
        self._next: dict[str, int] = {}
        self._by_identity: dict[int, str] = {}

    def fresh(self, hint: str) -> str:
        """A name that reads like `hint`, which may be any text."""
        if not (hint.isascii() and hint.isidentifier() and len(hint) <= _LONGEST):
            hint = _NOT_A_NAME.sub("_", hint).strip("_")[-_LONGEST:] or "value"
            if hint[0].isdigit():
                hint = f"item_{hint}"
        name = hint
        while name in self._taken:
            count = self._next[hint] = self._next.get(hint, 0) + 1
            name = f"{hint}_{count}"
        self._taken.add(name)
        return name

    def bind(self, thing: Any, hint: str) -> str:
        """The name by which the source refers to `thing`."""
        name = self._by_identity.get(id(thing))
        if name is None:
            name = self._by_identity[id(thing)] = self.fresh(hint)
            self.bound[name] = thing
        return name


def shorten_paths(paths: Iterable[str]) -> dict[str, str]:
    """For each dotted path, its indices and the fewest last parts that tell it from the others.

    `encoder.layer.0.attention.self.query.weight` becomes `layer_0_query_weight`.
    """
    waiting = {path: path.split(".") for path in paths}
    short: dict[str, str] = {}
    tail = 2
    while waiting:
        tried = {path: _abbreviate(parts, tail) for path, parts in waiting.items()}
        uses = Counter(tried.values())
        for path, name in tried.items():
            if uses[name] == 1 or len(waiting[path]) <= tail or tail > 8:
                short[path] = name
                del waiting[path]
        tail += 1
    return short


def _abbreviate(parts: list[str], tail: int) -> str:
    start = len(parts) - tail
    return "_".join(part for at, part in enumerate(parts) if at >= start or part.isdigit() or parts[at + 1].isdigit())

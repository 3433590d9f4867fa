"""Paths by which a function reaches an object, in the caller's own names."""

from __future__ import annotations

import re

from tracer import torch_private

_MEMBER = re.compile(rf"\.(?:{'|'.join(torch_private.MODULE_MEMBERS)})\['(\w+)'\]")
_KEY = re.compile(r"\['?(\w+)'?\]")
_MOST_STEPS = 40
ROOT_MODULE = "model"
THE_CALL = "the call"  # The path of the arguments as a whole.


class Path:
    """A root such as `batch`, or a step such as `['pixels']` from another path. It holds none of the objects."""

    __slots__ = ("key", "parent", "step")

    def __init__(self, parent: Path | None, step: str) -> None:
        self.parent, self.step = parent, step
        self.key: int = hash((parent and parent.key, step))  # The same for the same path in a later recording.

    def __str__(self) -> str:
        steps: list[str] = []
        path: Path | None = self
        while path:
            steps.append(path.step)
            path = path.parent
        if len(steps) > _MOST_STEPS:
            steps[_MOST_STEPS // 2 : -_MOST_STEPS // 2] = ["..."]
        return _MEMBER.sub(r".\1", "".join(reversed(steps)))

    def dotted(self) -> str:
        """As `named_modules` would spell it."""
        return _KEY.sub(r".\1", str(self)).removeprefix(f"{ROOT_MODULE}.")

"""How long autocast keeps its casts of the weights: until the program's outermost block of autocast ends.

The uses of a weight that share a cast add up their gradients in half precision, so a replay must share as eager does.
"""

from __future__ import annotations

import itertools

from tracer.trace import runtime
from tracer.trace.ir import Block, Call, Step, makes_a_node


class AutocastBlocks:
    """The outermost block of autocast in which each step was recorded."""

    def __init__(self) -> None:
        self._depth = self._count = 0
        self._numbers: dict[Step, int] = {}

    def change_depth(self, change: int) -> None:
        self._count += not self._depth
        self._depth += change

    def note(self, step: Step) -> None:
        if self._depth:
            self._numbers[step] = self._count

    def mark(self, steps: list[Step]) -> None:
        """Edit the contexts of these steps, so that each block with gradients or writes is one `with` statement."""
        places = [at for at, step in enumerate(steps) if step in self._numbers]
        for _, run in itertools.groupby(places, lambda at: self._numbers[steps[at]]):
            first, *rest = run
            block = steps[first : max(rest, default=first) + 1]
            if any(makes_a_node(step) or (type(step) is Call and step.writes) for step in block):
                _join(block)


def _join(steps: list[Step]) -> None:
    if all(step.contexts == steps[0].contexts for step in steps):
        contexts = tuple(Block(*context) for context in steps[0].contexts)
        for step in steps:
            step.contexts = contexts
    else:
        outer = Block(runtime.sharing_casts)
        for step in steps:
            step.contexts = (outer, *step.contexts)

"""Replaces groups of calls with kernels, and keeps the dataflow up to date so that kernels can be fused further."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tracer.backends.passes.dataflow import Dataflow, info_of
from tracer.trace import Trace
from tracer.trace.ir import Call, Step, Value, makes_a_node

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Rewriter(Dataflow):
    """A trace that is being edited. A new call takes the place of one of those that it replaces."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._steps: list[Step | None] = list(trace.steps)
        self.place = {step: place for place, step in enumerate(trace.steps)}

    def calls(self, *, backwards: bool = False) -> Iterator[Call]:
        """Each call as it is when its turn comes."""
        for place in range(len(self._steps))[:: -1 if backwards else 1]:
            if type(step := self._steps[place]) is Call:
                yield step

    def replace(self, old: Iterable[Call], new: Call, at: Call) -> Call:
        """Put the pure call `new` where `at` was. Writes among the old calls must be to their own results."""
        place, epoch = self.place[at], self.epoch[at] + (at not in self.pure)
        for call in dict.fromkeys(old):
            self._steps[self.place.pop(call)] = None
            for value in call.inputs():
                self.readers[value].pop(call, None)
        self._steps[place], self.place[new] = new, place
        self.note(new, epoch)
        self.pure.add(new)
        return new

    def finish(self, made_by: str) -> Trace:
        return self.trace.rewritten(made_by, [step for step in self._steps if step is not None])

    def can_be_kernel(self, call: Call) -> bool:
        return not makes_a_node(call) and self.suits_kernels(call)

    def suits_kernels(self, call: Call) -> bool:
        """Whether `call` has only CPU tensors of one of the kernels' dtypes, and masks."""
        if not self.is_plain(call):
            return False
        made, *others = (value.tensor for value in (*call.outputs(), *call.inputs()) if value.tensor)
        return made.dtype in KERNEL_DTYPES and all(info.dtype in (made.dtype, torch.bool) for info in others)

    def next_step(self, call: Call) -> Call | None:
        """The call that alone reads the result of `call`, if a kernel may do its work too. It may work in place."""
        reader = self.only_reader(call.result) if type(call.result) is Value else None
        if not reader or not self.can_be_kernel(reader) or "out" in reader.kwargs:
            return None
        return reader if reader in self.pure or reader.writes == (call.result,) else None

    def source(self, value: Any, reader: Call) -> Call | None:
        """The pure call that makes `value` for `reader` alone, which takes it once."""
        maker = self.maker.get(value) if info_of(value) and reader.inputs().count(value) == 1 else None
        return maker if maker and maker in self.pure and self.only_reader(value) is reader else None

    def is_ready(self, values: Iterable[Value], at: Call) -> bool:
        """Whether all these values are made before `at`."""
        return all(value not in self.maker or self.place[self.maker[value]] < self.place[at] for value in values)

    def extend(self, call: Call, others: Iterable[Call], at: Call, *args: Any, **kwargs: Any) -> Call:
        """Fuse `others` into the kernel `call`, which gains keywords, and new arguments if any are given."""
        new = Call(call.target, args or call.args, call.kwargs | kwargs, at.result, call.site, call.contexts)
        return self.replace([call, *others], new, at)

    def between(self, start: int, stop: int) -> list[Call]:
        return [step for step in self._steps[start:stop] if type(step) is Call]

"""The data of a trace, and what passes do with it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Protocol, Self

from tracer.trace.ir import Call, Step, Value, map_values, substitute, values_in


class Guards(Protocol):
    """What must hold before the first step of a trace."""

    def lines(self) -> Iterable[str]:
        """Every guard, one to a line."""

    def summary(self, most: int) -> list[str]:
        """The same in brief, in about `most` lines."""

    def inputs_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The inputs that the trace takes for this call. Raises a ValueError if the guards do not hold."""

    def argument_source(self) -> str:
        """The text of `def unpack(args, kwargs)`, which needs only torch, and returns the inputs or else None.

        Raises a ValueError, with the reason, if the guards on the arguments cannot be written so.
        """

    def state_holds(self) -> bool:
        """Whether all that the call read outside its arguments, torch's settings aside, is still as it was."""


class Failure(NamedTuple):
    """An exception that ended a call. It is kept as text, so that it holds no frames or tensors."""

    error: str
    step: Step | None  # The step that raised it, or None if the Python between steps did.
    operands: dict[Value, str]  # The dtype and shape, or the value, of each input of that step.


@dataclasses.dataclass(eq=False, repr=False)
class Graph:
    """What one call did, as a straight line of steps."""

    name: str
    inputs: list[Value]  # Given afresh on each call: arguments, and state that keeps being rebound.
    state: dict[Value, Any]  # The same objects on each call, such as weights. Their contents may change.
    steps: list[Step]
    write_back: list[Call]  # Builds objects and edits the caller's. Runs last, and cannot fail.
    result: Any
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # Grad mode and the like, on entry.
    guards: Guards | None = None
    made_by: str = "recording"
    before: Self | None = None  # The trace that the pass `made_by` was given.
    key: Hashable | None = None  # The `CacheKey` that the front end files it under.
    failure: Failure | None = None  # Set if the call raised. The trace then ends there, and is only for reading.

    def __repr__(self) -> str:
        return f"<Trace of {self.name}: {len(self.steps)} step{'s' * (len(self.steps) != 1)}, from {self.made_by}>"

    def history(self) -> list[Self]:
        """This trace as it was recorded and after each pass that changed it."""
        return [*self.before.history(), self] if self.before else [self]

    def guarded(self, guards: Guards, key: Hashable) -> Self:
        """This trace with guards and a key, which hold for each earlier stage too."""
        before = self.before and self.before.guarded(guards, key)
        return dataclasses.replace(self, guards=guards, key=key, before=before)

    def rewritten(self, made_by: str, steps: list[Step], replacements: dict[Value, Value] | None = None) -> Self:
        """The trace that a pass makes of this one: these steps, and each replaced value swapped where it is read."""
        if not replacements and steps == self.steps:
            return self
        swaps = dict(replacements or {})
        for old, new in swaps.items():
            while new in swaps:
                new = swaps[old] = swaps[new]
        return dataclasses.replace(
            self,
            steps=[substitute(step, swaps) for step in steps],
            write_back=[substitute(call, swaps) for call in self.write_back],  # type: ignore[misc]
            result=map_values(lambda value: swaps.get(value, value), self.result),
            made_by=made_by,
            before=self,
        )

    def outputs(self) -> list[Value]:
        """The values that outlive the steps: those returned or written back."""
        return values_in(self.result) + [value for call in self.write_back for value in call.inputs()]

    def check(self) -> None:
        """Raise a ValueError unless each value is made once, before it is read."""
        known = {*self.inputs, *self.state}
        for index, step in enumerate([*self.steps, *self.write_back, Call(None, (self.result,))]):
            for value in step.inputs():
                if value not in known:
                    raise ValueError(f"after {self.made_by}, step {index} reads {value.hint!r} before it is made")
            for value in step.outputs():
                if value in known:
                    raise ValueError(f"after {self.made_by}, step {index} makes {value.hint!r} a second time")
                known.add(value)

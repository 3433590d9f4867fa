"""The `Trace`: one recorded call, as a straight line of steps."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from tracer.trace import source
from tracer.trace.ir import Call, Step, Value, map_values, substitute, values_in


@dataclasses.dataclass(eq=False, repr=False)
class Trace:
    """What one call did. `str()` gives the Python source that a hit runs."""

    name: str
    inputs: list[Value]  # Given afresh on each call: arguments, and state that keeps being rebound.
    state: dict[Value, Any]  # The same objects on each call, such as weights. Their contents may change.
    steps: list[Step]
    write_back: list[Call]  # Builds objects and edits the caller's. Runs last, and cannot fail.
    result: Any
    draws_random: bool = False  # From torch's default generator.
    generators: list[Value] = dataclasses.field(default_factory=list)  # The other generators that it draws from.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # Grad mode and the like, on entry.
    guards: Any = None  # What must hold before the first step: `lines()` lists it all, `summary(most)` in brief.
    made_by: str = "recording"
    before: Trace | None = None  # The trace that the pass `made_by` was given.

    def __str__(self) -> str:
        return self.source.text

    def __repr__(self) -> str:
        return f"<Trace of {self.name}: {len(self.steps)} steps, from {self.made_by}>"

    @functools.cached_property
    def source(self) -> source.Source:
        return source.write(self)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """The source, compiled. It takes the `inputs` by position and checks none of the `guards`."""
        return self.source.compile()

    def history(self) -> list[Trace]:
        """This trace as it was recorded and after each pass that changed it."""
        return [*self.before.history(), self] if self.before else [self]

    def rewritten(self, made_by: str, steps: list[Step], replacements: dict[Value, Value] | None = None) -> Trace:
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

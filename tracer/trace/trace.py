"""The `Trace`: one recorded call, as a straight line of steps."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tracer.trace import source
from tracer.trace.ir import Call, Step, Value, map_values, substitute, values_in
from tracer.views.viewable import Viewable

if TYPE_CHECKING:
    import torch.fx

    from tracer.views.listing import Listing
    from tracer.views.profile import Profile


@dataclasses.dataclass(eq=False, repr=False)
class Trace(Viewable):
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
        return f"<Trace of {self.name}: {len(self.steps)} step{'s' * (len(self.steps) != 1)}, from {self.made_by}>"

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

    def listing(self) -> Listing:
        from tracer.views.whole import source_listing

        return source_listing(self)

    def fold(self) -> Listing:
        """The source in brief: each repeated layer or loop once, and temporaries chained into their readers."""
        from tracer.views.brief import brief

        return brief(self, fold=True)

    def submodule(self, path: str) -> Trace:
        """The calls made inside the module at `path`, from the values that they read to those that are used later."""
        from tracer.views.submodule import pick

        return pick(self, path)

    def diff(self, other: Trace, *, fold: bool = True) -> Listing:
        """The guards and calls that differ in `other`. With `fold`, a change to every layer is shown once."""
        from tracer.views.diff import diff

        if not isinstance(other, Trace):
            raise TypeError(f"diff takes a Trace, not a {type(other).__name__}. Pass one of tracer.traces(fast).")
        return diff(self, other, fold=fold)

    def list_guards(self, containing: str = "") -> Listing:
        """Everything that must hold for this trace to be replayed, or the part of it that mentions `containing`."""
        from tracer.views.whole import guard_listing

        return guard_listing(self, containing)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time and memory by module and by operation, for a call with these arguments. It leaves nothing changed."""
        from tracer.views.profile import profile

        return profile(self, args, kwargs)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the recorded calls as a Python file, whose `load(weights)` returns them as a function."""
        from tracer.views.files import write_file
        from tracer.views.script import Script

        write_file(path, Script(self).text(), overwrite=overwrite)

    def weights(self) -> dict[str, Any]:
        """What the saved file needs, by name: parameters, buffers, and objects that it cannot import. Not copies."""
        from tracer.views.script import Script

        return Script(self).weights

    def to_fx(self) -> torch.fx.GraphModule:
        from tracer.trace.fx import to_fx

        return to_fx(self)

"""The public `Trace`. Each view is imported on first use, so that the jit starts without them."""

from __future__ import annotations

import os
import weakref
from typing import TYPE_CHECKING, Any

from tracer.trace import trace as internal
from tracer.views.listing import Listing, Viewable

if TYPE_CHECKING:
    import torch.fx

    from tracer.views.profile import Profile
    from tracer.views.values import Values

_made_for: weakref.WeakKeyDictionary[internal.Trace, weakref.ref[Trace]] = weakref.WeakKeyDictionary()


class Trace(internal.Trace, Viewable):
    """What one call did, and the ways to look at it. `str()` gives the Python source that a hit runs."""

    @staticmethod
    def of(trace: internal.Trace) -> Trace:
        """`trace` with the views. It is the same object each time, for as long as anyone holds it."""
        if isinstance(trace, Trace):
            return trace
        public = _made_for[trace]() if trace in _made_for else None
        if public is None:
            public = Trace.__new__(Trace)
            vars(public).update(vars(trace), before=trace.before and Trace.of(trace.before))
            _made_for[trace] = weakref.ref(public)
        return public

    def listing(self) -> Listing:
        from tracer.views.whole import source_listing

        return source_listing(self)

    def fold(self) -> Listing:
        """The source in brief: each repeated layer or loop once, and temporaries chained into their readers."""
        from tracer.views.brief import brief

        return brief(self)

    def submodule(self, path: str) -> Trace:
        """The calls made inside the module at `path`, from the values that they read to those that are used later."""
        from tracer.views.submodule import pick

        return Trace.of(pick(self, path))

    def diff(self, other: Trace, *, fold: bool = True) -> Listing:
        """The guards and calls that differ in `other`. With `fold`, a change to every layer is shown once."""
        from tracer.views.diff import diff

        if not isinstance(other, Trace):
            raise TypeError(f"diff takes a Trace, not a {type(other).__name__}. Pass one of tracer.traces(fast).")
        return diff(self, other, fold=fold)

    def list_guards(self, containing: str = "") -> Listing:
        """Everything that must hold for this trace to be replayed, or the part of it that mentions `containing`."""
        from tracer.views.guards import guard_listing

        return guard_listing(self, containing)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time and memory by module and by operation, for a call with these arguments. It leaves nothing changed."""
        from tracer.views.profile import profile

        return profile(self, args, kwargs)

    def values(self, /, *args: Any, **kwargs: Any) -> Values:
        """Every intermediate tensor by name, for a call with these arguments. It leaves nothing changed."""
        from tracer.views.snapshots import take_snapshots
        from tracer.views.values import Values

        return Values(self, *take_snapshots(self, args, kwargs))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the recorded calls as a Python file, whose `load(weights)` returns them as a function."""
        from tracer.views.deploy.files import write_file
        from tracer.views.deploy.script import script_of

        write_file(path, script_of(self), overwrite=overwrite)

    def weights(self) -> dict[str, Any]:
        """What the saved file needs, by name: parameters, buffers, and objects that it cannot import. Not copies."""
        from tracer.views.deploy.script import weights_of

        return weights_of(self)

    def to_fx(self) -> torch.fx.GraphModule:
        from tracer.trace.fx import to_fx

        return to_fx(self)

"""The list of the C functions that a recording can follow. A call of any other is an effect.

A handler is given the recorder, the function and its arguments. It does all that the function does, and records it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tracer.objects import kinds
from tracer.objects.kinds import ABSENT
from tracer.record.python.callers import call_from_its_line
from tracer.record.recorder import Recorder
from tracer.record.refusal import LOST

Handling = Callable[..., Any]


class Handler(NamedTuple):
    """A function that stands in for a C function, and the arguments that it is ready for."""

    run: Handling
    fewest: int
    most: int
    keywords: tuple[str, ...] | None  # None stands for any.

    def __call__(self, recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.fewest <= len(args) <= self.most and (
            not kwargs or self.keywords is None or all(map(self.keywords.__contains__, kwargs))
        ):
            return self.run(recorder, function, *args, **kwargs)
        return refuse_call(recorder, function, *args, **kwargs)


BY_FUNCTION: dict[int, tuple[Any, Handler]] = {}  # By id, with the function to keep that alive.
BY_OWNER: dict[type, Handler] = {}  # For the methods of a class that have no handler of their own.
BY_TYPE: dict[type, Handler] = {}  # For instances that are called.


def handles(*functions: Any, takes: int | tuple[int, int] = (0, 1 << 30), keywords: Any = (), table: Any = None) -> Any:
    """Registers a handler. `takes` is the number of positional arguments, or the fewest and the most."""

    def register(run: Handling) -> Handling:
        handler = Handler(run, *((takes, takes) if isinstance(takes, int) else takes), keywords)
        for function in functions:
            if table is None:
                BY_FUNCTION[id(function)] = function, handler
            else:
                table[function] = handler
        return run

    return register


def methods(owners: Any, names: str) -> list[Any]:
    """Those of these methods that each of these classes defines itself."""
    owners = owners if type(owners) is tuple else (owners,)
    return [vars(owner)[name] for owner in owners for name in names.split() if name in vars(owner)]


def refuse_call(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    refuse(recorder, function)
    return call_from_its_line(function, args, kwargs)[0]


def call_pure(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that a replay leaves out, and whose only possible effect is a warning."""
    has_warned: Any = False
    try:
        result, has_warned = call_from_its_line(function, args, kwargs, DeprecationWarning)
    except Warning:
        has_warned = True
        raise
    finally:
        if has_warned:
            recorder.refuse(f"{_name_of(recorder, function)} gives a warning, which a replay would lose")
    return result


def refuse_finaliser(recorder: Recorder, cls: Any) -> None:
    """Before an instance of `cls` is made. A replay makes none that the call drops."""
    if issubclass(type(cls), type) and recorder.lookup(cls, "__del__") is not ABSENT:
        recorder.refuse(f"it makes a {cls.__name__}, which has a finaliser")


def refuse_import(recorder: Recorder, name: str) -> None:
    recorder.refuse(f"it imports {name}", "Import it before the call.", is_set_up=True)


def refuse(recorder: Recorder, function: Any) -> None:
    recorder.refuse(f"it calls {_name_of(recorder, function)}, {LOST}")


def _name_of(recorder: Recorder, function: Any) -> str:
    """As the user's line spells it, where the function is one that a library calls on that line's behalf."""
    called = recorder.tape.library_call()
    if called:
        return called
    name = getattr(function, "__qualname__", None) or f"a {type(function).__name__}"
    is_method = type(function) in kinds.C_METHODS or (type(function) in kinds.C_FUNCTIONS and kinds.is_bound(function))
    module = None if is_method else getattr(function, "__module__", None)
    return (
        f"{module}.{name}".removeprefix("builtins.").removeprefix("None.").lstrip("_").replace("TensorBase", "Tensor")
    )

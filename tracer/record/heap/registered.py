"""Rebuilding an instance of a registered type with the type's own functions."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tracer.objects import kinds, readers
from tracer.pytree import layout, registry
from tracer.record.frames import interrupts, is_own_function
from tracer.record.recorder import Recorder
from tracer.record.refusal import TrialStopped

_DEEPEST_COMPARISON = 16
_LOCKS = (type(threading.Lock()), type(threading.RLock()))  # The call cannot have taken one, so all are alike.


@contextlib.contextmanager
def trial(recorder: Recorder) -> Iterator[None]:
    """Runs user code that the program itself did not call. An effect ends the block before it happens."""
    tape = recorder.tape
    was_trial, tape.is_trial = tape.is_trial, True
    try:
        yield
    except TrialStopped:
        pass
    except Exception as error:
        if interrupts(error):
            raise
    finally:
        tape.is_trial = was_trial


def parts_to_rebuild_from(recorder: Recorder, thing: Any) -> tuple[Callable[..., Any], list[Any], Any] | None:
    """The unflatten function of `thing`, its children and its context; None unless they give the same object back."""
    cls = type(thing)
    node = registry.OWN.get(cls) or (None if layout.layout_of(cls) else registry.lookup(cls))
    if node is None or is_own_function(node.unflatten):
        return None
    steps = len(recorder.tape.steps)
    with trial(recorder), unchanged(recorder, thing):
        children, context = recorder.call(tuple, recorder.call(node.flatten, thing))
        children = recorder.call(list, children)
        rebuilt = recorder.call(node.unflatten, list(children), context)
        copies: list[tuple[Any, Any]] = []
        if len(recorder.tape.steps) == steps and _is_alike(recorder, rebuilt, thing, copies):
            holder = f"a {cls.__qualname__}, whose unflatten function copies it,"
            recorder.read_only |= {id(part): (part, holder) for part, _ in copies if part is not thing}
            return node.unflatten, children, context
    return None


@contextlib.contextmanager
def unchanged(recorder: Recorder, thing: Any) -> Iterator[None]:
    """A trial must not edit what the call made, as a constructor that is given the same children again might."""
    held, waiting = {}, [thing]
    for part in waiting:
        is_own_object = not (kinds.is_constant(part) or kinds.is_definition(part) or id(part) in recorder.heap.seen)
        if is_own_object and id(part) not in held:
            held[id(part)] = part
            waiting += _parts(part)
    outer, recorder.untouchable = recorder.untouchable, held
    try:
        yield
    finally:
        recorder.untouchable = outer


def _is_alike(
    recorder: Recorder, rebuilt: Any, thing: Any, copies: list[tuple[Any, Any]], depth: int = _DEEPEST_COMPARISON
) -> bool:
    """Whether two objects hold the same. `copies` gains each mutable part of `thing` that was copied, with its copy."""
    cls = type(thing)
    if rebuilt is thing:
        return True
    if kinds.is_constant(thing):  # A symbol may have another value on the next call.
        return readers.matches(rebuilt, thing) and recorder.symbols.by_id.keys().isdisjoint((id(rebuilt), id(thing)))
    if not issubclass(cls, layout.FROZEN):
        if id(thing) in recorder.heap.seen or id(rebuilt) in recorder.heap.seen or id(thing) in recorder.read_only:
            return False
        if met := [(part is thing, copy is rebuilt) for part, copy in copies if part is thing or copy is rebuilt]:
            return all(met[0])  # What is shared in one must be shared in the other.
        copies.append((thing, rebuilt))
    # What only C code can see of the registered object itself is left to its functions.
    is_readable = depth == _DEEPEST_COMPARISON or cls in _LOCKS or layout.layout_of(cls) is not None
    if type(rebuilt) is not cls or not depth or not is_readable or hasattr(cls, "__torch_function__"):
        return False
    parts, others = (_parts(each) for each in (rebuilt, thing))
    return len(parts) == len(others) and all(
        _is_alike(recorder, part, other, copies, depth - 1) for part, other in zip(parts, others, strict=True)
    )


def _parts(thing: Any) -> list[Any]:
    found = layout.layout_of(type(thing))
    if found is None:
        return [*readers.instance_dict(thing).items()] if type(thing).__dictoffset__ else []
    attributes = layout.read_attributes(thing, found)
    return [layout.read_setting(thing, found), *layout.read_items(thing, found), *attributes.items()]

"""Recording a call. Where sizes or numbers have varied, a rehearsal with run-time numbers comes first.

The rehearsal is taken back, and the caller always gets the result of the real run. Its trace is kept only if it made
the same calls as the real run did, so code that can tell a run-time number from a plain one changes nothing.
"""

from __future__ import annotations

import logging
import threading
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from tracer import torch_private
from tracer.pytree.constants import constant_token, is_constant
from tracer.record import caches, rehearsal, settings
from tracer.record.builder import Builder
from tracer.record.changes import Change, find_changes
from tracer.record.history import History
from tracer.record.observer import Observer
from tracer.record.operations import tensors_in
from tracer.record.paths import ROOT_MODULE
from tracer.record.refusal import Refusal, RehearsalStopped
from tracer.record.seen import Arguments
from tracer.record.snapshot import Snapshot
from tracer.record.tape import Tape
from tracer.trace import operators, undo
from tracer.trace.ir import Call, Check, Value, calls_in

_local = threading.local()
logger = logging.getLogger("tracer")


class Callee(NamedTuple):
    function: Any
    name: str
    parameters: Iterable[str]  # A name for each position.


class Forward:
    """Calls whatever a module's `forward` is at the time, without the module's hooks."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        for name in ("__doc__", "__name__"):
            setattr(self, name, getattr(module.forward, name, None))

    @property
    def __wrapped__(self) -> Any:
        return self.module.forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.module.forward(*args, **kwargs)


class Recording:
    """What one run did and could read. With a `refusal`, it holds only what was read until then."""

    def __init__(self, callee: Callee, args: Any, kwargs: Any, history: History, *, is_rehearsal: bool) -> None:
        arguments = Arguments(args, kwargs, callee.parameters)
        self.snapshot = Snapshot(arguments, history.argument_names if is_rehearsal else ())
        self.tape = Tape(self.snapshot, history, is_rehearsal=is_rehearsal)
        self.observer = Observer(self.tape)
        self.reads = self.observer.reads
        self.refusal: Refusal | None = None
        self.why_sizes_are_fixed: Refusal | None = None  # What went wrong in the rehearsal before it.
        self.changes: list[Change] = []
        self.write_back: list[Call] = []
        self.result: Any = None
        self.draws_random = self.fills_a_cache = False
        self.callee = callee
        self._idle_writes: set[Call] = set()  # A run with plain numbers may not notice these.

    def start(self) -> None:
        function = self.callee.function
        self.snapshot.settle()
        if type(function) is Forward:
            function = function.module
        owner = function.__self__ if type(function) is types.MethodType else function
        if issubclass(type(owner), torch.nn.Module):
            self.snapshot.add_root(owner, ROOT_MODULE)
        self.snapshot.add_callee(function, self.callee.name)
        self.snapshot.add_names(("forward",))
        self.snapshot.add_root(torch.Tensor, "Tensor")
        self.snapshot.settle()

    def run(self, rehearsed: Recording | None = None) -> Any:
        ambient, random_state = torch_private.GlobalStateGuard(), torch.get_rng_state()
        returned = self.observer.run(self.callee.function, *self.snapshot.arguments.split())
        self.refusal = self.observer.refusal
        if not self.refusal:
            may_draw = any(call.eager or operators.draws_random(call) for call in calls_in(self.tape.steps))
            self.draws_random = may_draw or not torch.equal(random_state, torch.get_rng_state())
            try:
                if not ambient.check() or settings.read_settings() != self.tape.entry_settings:
                    raise Refusal("it leaves a setting of torch changed", "Change it in a `with` block.")
                self._conclude(returned, rehearsed)
            except Refusal as refusal:
                self.refusal = refusal.with_traceback(None)
            except RecursionError:
                self.refusal = Refusal("what it returns or stores is nested too deeply to build again")
        return returned

    def _conclude(self, returned: Any, rehearsed: Recording | None) -> None:
        self.reads.refuse_unknown_closures()
        self.observer.set_up = self.observer.set_up or self.reads.opened_too_late
        if self.snapshot.numpy_state and self.snapshot.numpy_state.has_changed():
            raise Refusal("it draws from np.random, which a replay would not", "Draw with torch, or before the call.")
        if final := self.tape.final_write:
            if any(type(step) is Check for step in self.tape.steps[final[0] :]):
                raise final[1]
        for seen in self.snapshot.caches:
            caches.refuse_arguments_as_keys(seen, self.snapshot)
            entries = caches.entries_of(seen.value)
            stored = tensors_in([result for key, result in entries if caches.can_be_found(key, self.snapshot)])
            if any(self.tape.known(tensor) and id(tensor) not in self.snapshot.seen for tensor in stored):
                self.fills_a_cache = True
                self.observer.set_up = Refusal(f"it stores a tensor in the cache of {seen.path}")
        self.changes = find_changes(self.snapshot)
        if rehearsed:  # The two may have met the objects in different orders.
            places = {id(change.seen.value): place for place, change in enumerate(rehearsed.changes)}
            self.changes.sort(key=lambda change: places.get(id(change.seen.value), len(places)))
        builder = Builder(self.tape)
        for change in self.changes:
            effective, idle = change.split()
            builder.add_edits(effective.redo())
            first_idle = len(builder.calls)
            builder.add_edits(idle.redo())
            self._idle_writes.update(builder.calls[first_idle:])
        self.write_back, self.result = builder.finish(builder.build(returned))
        for kept in self.observer.operations.kept_for_backward:
            kept.refuse_if_shared(builder)

    @property
    def runs_straight_through(self) -> bool:
        """Whether a replay never has to be taken back: no check can stop it, and an exception loses no edit."""
        return not self.changes and not any(type(step) is Check for step in self.tape.steps)

    def release(self) -> None:
        """Let go of the arguments now, rather than when the collector finds the cycles that hold them."""
        for part in (
            self.observer.operations,
            self.observer.scopes,
            self.reads,
            self.observer,
            self.tape,
            self.snapshot,
        ):
            vars(part).clear()
        self.changes = []

    def signature(self) -> list[Any]:
        """The calls made and the objects built, each with a token that has plain numbers in place of run-time ones."""
        order: dict[Value, int] = {}

        def token(nest: Any) -> Any:
            if type(nest) is Value:
                return token(nest.number) if nest.number is not None else order.setdefault(nest, len(order))
            if type(nest) is dict:
                return token(list(nest.items()))
            if type(nest) is slice:
                return token((slice, nest.start, nest.stop, nest.step))
            if type(nest) in (tuple, list):
                return [token(item) for item in nest]
            return constant_token(nest) if is_constant(nest) else id(nest)

        writes = (call for call in self.write_back if call not in self._idle_writes)
        calls = (*self.observer.operations.computed, *writes, Call(None, (self.result,)))
        return [(call, (call.target, token((call.args, call.kwargs)))) for call in calls]


def is_recording() -> bool:
    return getattr(_local, "is_recording", False)


def record(callee: Callee, args: Any, kwargs: Any, history: History) -> tuple[Any, Recording | Refusal]:
    """Run the call. Returns its result, with its recording or the reason why none could be started."""
    try:
        _local.is_recording = True
        try:
            rehearsed = _rehearse(callee, args, kwargs, history)
            real = Recording(callee, args, kwargs, history, is_rehearsal=False)
            real.start()
        except Refusal as refusal:
            reason = refusal.with_traceback(None)
        else:
            returned = real.run(rehearsed)
            if rehearsed and not real.refusal and not real.observer.set_up:
                fault = rehearsed.refusal or _difference(rehearsed.signature(), real.signature())
                if not fault:
                    real.release()
                    return returned, rehearsed
                history.note_failed_rehearsal(left_out_text=rehearsed.tape.left_out_text)
                real.why_sizes_are_fixed = fault
            if rehearsed:
                rehearsed.release()
            return returned, real
    finally:
        _local.is_recording = False
    return callee.function(*args, **kwargs), reason


def _difference(rehearsed: list[Any], real: list[Any]) -> Refusal | None:
    for (call, token), (_, other) in zip(real, rehearsed, strict=False):
        if token != other:
            logger.debug("the real run made %s where the rehearsal made %s", token, other)
            return Refusal("it can tell a run-time number from a plain one", site=call.site)
    return None


def _rehearse(callee: Callee, args: Any, kwargs: Any, history: History) -> Recording | None:
    """A recording with run-time numbers, with all that it did taken back; None if there is no cause or no way."""
    if not history.allows_symbols or settings.counts_saved_tensors(settings.read_settings()):
        return None
    if not rehearsal.is_called_for(Arguments(args, kwargs, callee.parameters), history):
        return None
    recording = Recording(callee, args, kwargs, history, is_rehearsal=True)
    recording.start()
    log = recording.observer.operations.undo_log
    undo.save_random(log)
    try:
        rehearsal.substitute_symbols(recording.tape, log)
        recording.run()
    except RehearsalStopped:
        recording.refusal = recording.observer.refusal
    except Exception as error:
        logger.debug("the rehearsal failed", exc_info=error)
        message = str(error).partition("\n")[0]
        recording.refusal = Refusal(f"run-time numbers made it raise {type(error).__name__}: {message}")
    finally:
        for change in find_changes(recording.snapshot):
            change.undo()
        if recording.snapshot.numpy_state:
            recording.snapshot.numpy_state.restore()
        undo.roll_back(log)
    return recording

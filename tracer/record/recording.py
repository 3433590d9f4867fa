"""Recording a call: it runs once, for real, with its Python instrumented."""

from __future__ import annotations

import itertools
import math
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from tracer import torch_private
from tracer.objects import readers
from tracer.objects.kinds import ABSENT
from tracer.objects.sources import ARGS, KWARGS, ROOT_MODULE, Guard, Source, Test
from tracer.record.capture import Capture
from tracer.record.frames import comes_from_outside
from tracer.record.heap.builder import Builder, inline_literals
from tracer.record.heap.heap import Heap, Seen
from tracer.record.history import History
from tracer.record.python import calls
from tracer.record.recorder import Faster, Recorder, thread
from tracer.record.refusal import Refusal
from tracer.record.schedule import schedule
from tracer.record.tape import logger
from tracer.record.torch import settings
from tracer.trace import Trace, numbers, runtime, tidy, undo
from tracer.trace.failure import failed_trace
from tracer.trace.ir import Call, Step, calls_in, makes_a_node, values_in

_SAMPLE_OF_GUARDS = 32
_METHOD_PARTS = [f"__{name}__" for name in "self func code dict defaults kwdefaults annotations".split()]
_ADDRESSES = range(1 << 32, 1 << 56, 16)


class Callee(NamedTuple):
    """What is recorded. With no `function`, the first argument is called with the others."""

    function: Any
    name: str
    parameters: Iterable[str]  # Names for the first positions.


class Forward:
    """Calls a module's `forward` without its hooks: the one that is `kept`, or else whatever it is at the time."""

    __slots__ = ("kept", "module")

    def __init__(self, module: torch.nn.Module, kept: Any = None) -> None:
        self.module, self.kept = module, kept

    @property
    def __wrapped__(self) -> Any:
        return self.module.forward if self.kept is None else self.kept

    def __getattr__(self, name: str) -> Any:
        if name not in _METHOD_PARTS:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


class Recording:
    """One run of a callee. After `run` has returned or raised, `capture` holds what it showed."""

    def __init__(self, callee: Callee, history: History, faster: Faster) -> None:
        self.callee, self.history, self.faster = callee, history, faster
        self.capture: Capture | None = None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, outer = Recorder(self.history, sys._getframe(), calls, self.faster), thread.recorder
        ambient = torch_private.GlobalStateGuard()
        function, given, keywords = self._admit(recorder, args, kwargs)
        try:
            thread.recorder = recorder
            returned = recorder.resolve(function)(*given, **keywords)
        except Exception as error:
            self.capture = self._capture_failure(recorder, error)
            raise
        else:
            trace, given_back = None, recorder.heap.with_originals(returned)
            try:
                trace = self._conclude(recorder, returned, ambient)
            except Exception as error:
                recorder.tape.give_up(error)
            self.capture = _capture(recorder, trace)
        finally:
            thread.recorder = outer
            recorder.close()
        return given_back

    def _admit(self, recorder: Recorder, args: Any, kwargs: Any) -> tuple[Any, list[Any], dict[str, Any]]:
        """The callee and its arguments as the heap gives them, with symbols for the numbers that have varied."""
        heap, function = recorder.heap, self.callee.function
        owner = (
            function.module
            if type(function) is Forward
            else function.__self__
            if type(function) is types.MethodType
            else function
        )
        if issubclass(type(owner), torch.nn.Module):
            heap.root(owner, ROOT_MODULE)
        if function is not None:
            heap.root(function, self.callee.name)
        heap.guards.append(Guard(Source(ARGS, readers.length), Test.MATCHES, len(args)))
        heap.guards.append(Guard(Source(KWARGS, readers.members), Test.ALL_MATCH, tuple(kwargs)))
        positional, named = Seen(args, ARGS), Seen(kwargs, KWARGS)
        labels = zip(range(len(args)), itertools.chain(self.callee.parameters, itertools.repeat("")), strict=False)
        given = [heap.read(positional, readers.index, at, label=label) for at, label in labels]
        keywords = {name: heap.read(named, readers.item, name, ABSENT, label=name) for name in kwargs}
        return (given[0], given[1:], keywords) if function is None else (function, given, keywords)

    def _conclude(self, recorder: Recorder, returned: Any, ambient: Any) -> Trace | None:
        tape = recorder.tape
        if not tape.refusal:
            _check_end(recorder, ambient)
        result = None if tape.refusal else Builder(recorder, is_last=True).build(returned)
        if tape.refusal:
            return None
        tape.steps, result = inline_literals(tape.steps, tape.edits, result)
        tape.steps = _without_unread(recorder, result)
        if tape.steps:
            tape.steps[:0] = recorder.tensors.history_check(tape.steps[0].site)
        ordered = schedule(tape, recorder.tensors.memory, set(recorder.tensors.outside))
        if isinstance(ordered, Refusal):
            logger.debug("no trace, since %s", ordered)
            tape.refusal = ordered
            return None
        if any(call.target is runtime.are_apart for call in calls_in(ordered[0])):  # It trusts a tensor with itself.
            recorder.heap.aliases_matter.update(type(seen.thing) for seen in recorder.tensors.outside.values())
        trace = tidy.hoist_checks(tidy.drop_unused_numbers(self._trace(recorder, *ordered, result)))
        tape.autocast_blocks.mark(trace.steps)
        if tape.undoable and undo.needs_undo(trace):  # An undo would erase what another thread wrote meanwhile.
            written = {value for call in tape.undoable for value in call.writes}
            for root in set().union(*map(recorder.tensors.memory, written)) & recorder.tensors.outside.keys():
                recorder.sharing.require_solitude(recorder.tensors.outside[root])
        return None if tape.refusal else trace

    def _trace(self, recorder: Recorder, steps: list[Step], write_back: list[Call], result: Any) -> Trace:
        heap, tape = recorder.heap, recorder.tape
        used = {value for step in (*steps, *write_back) for value in step.inputs()}.union(values_in(result))
        places = {guard.source: at for at, guard in reversed(list(enumerate(heap.guards)))}
        inputs = sorted((value for value in heap.inputs if value in used), key=lambda v: places.get(heap.inputs[v], 0))
        state = {value: thing for value, thing in heap.state.items() if value in used}
        return Trace(self.callee.name, inputs, state, steps, write_back, result, settings=tape.entry_settings)

    def _capture_failure(self, recorder: Recorder, error: Exception) -> Capture:
        steps = [step for step in recorder.tape.steps if step not in recorder.tape.edits]
        had_refusal = recorder.tape.refusal is not None and recorder.failed_call is None
        failed = recorder.failed_call
        trace = self._trace(recorder, [*steps, *filter(None, [failed])], [], None)
        trace = failed_trace(tidy.drop_unused_numbers(trace), error, failed)
        recorder.tape.refuse(f"it raises {type(error).__name__}", "", is_set_up=comes_from_outside(error))
        return _capture(recorder, None if had_refusal else trace)


def _check_end(recorder: Recorder, ambient: Any) -> None:
    """What can be judged only once the call has returned."""
    tape, heap = recorder.tape, recorder.heap
    if recorder.open_blocks or not ambient.check() or settings.read_settings() != tape.entry_settings:
        return tape.refuse("it leaves a setting of torch changed", "Change it in a `with` block.")
    for (getter, args), answer in recorder.getters.items():
        heap.watch(getter, args, getter(*args) if recorder.has_switched else answer)
    if _uses_an_accelerator(tape.steps):  # A device without an index, as in `to("cuda")`, means the current one.
        heap.watch(torch.accelerator.current_device_index, (), torch.accelerator.current_device_index())
    if not tape.entry_settings["grad"] and any(map(makes_a_node, tape.steps)):  # Else the settings' guards do this.
        heap.watch(torch_private.has_saved_tensor_hooks, (), False)
        if tape.entry_settings["saved_tensor_hooks"]:
            tape.refuse("it turns gradients on under hooks on saved tensors", "Turn them on before the call.")
    for container, args in recorder.cached_containers.items():
        if container in heap.seen:  # Along another path the call may have read the symbols that were put in it.
            heap.pin(args)
    if recorder.addresses and _has_read_an_address(heap):
        tape.refuse("it may compare the result of id() with one from before the call", "Keep the objects themselves.")
    if changed := heap.changed_meanwhile():
        tape.refuse(f"another thread or a signal handler changed {changed} meanwhile", is_set_up=True)
    recorder.sharing.finish()
    if recorder.context_variables:
        tape.refuse(f"it leaves the context variable {next(iter(recorder.context_variables)).name} set")
    if recorder.has_written_a_weight and any(c.target is torch.autocast for step in tape.steps for c in step.contexts):
        tape.refuse("it writes to a weight and switches autocast, whose cache of weights a replay would empty sooner")
    return None


def _has_read_an_address(heap: Heap) -> bool:
    found = [*(guard.expected for guard in heap.guards), *heap.replaced.values()]
    for thing in found:
        if type(thing) in (tuple, frozenset):
            found += thing
    return any(type(thing) is int and thing in _ADDRESSES for thing in found)


def _uses_an_accelerator(steps: list[Step]) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    results = (value.tensor for step in steps for value in step.outputs() if value.tensor)
    return accelerator is not None and any(info.device.type == accelerator.type for info in results)


def _without_unread(recorder: Recorder, result: Any) -> list[Step]:
    tape = recorder.tape
    needed = set(values_in(result)).union(*(call.inputs() for call in tape.rechecks))
    kept = []
    for step in reversed(tape.steps):
        is_optional = step in tape.optional or (isinstance(step, Call) and numbers.cannot_raise(step))
        if not is_optional or not needed.isdisjoint(step.outputs()):
            needed.update(step.inputs())
            kept.append(step)
    return kept[::-1]


def _capture(recorder: Recorder, trace: Trace | None) -> Capture:
    heap, tape, tensors = recorder.heap, recorder.tape, recorder.tensors
    guards = heap.guards[: tape.guards_at_refusal] if tape.refusal else [*heap.guards, *tensors.guards()]
    if tape.refusal:  # These only recognise the calls that go the same way, for which a sample will do.
        del guards[_SAMPLE_OF_GUARDS:-_SAMPLE_OF_GUARDS]
    if heap.compared_constants:
        guards = [
            guard._replace(test=Test.IS)
            if guard.test is Test.MATCHES and id(guard.expected) in heap.compared_constants
            else guard
            for guard in guards
        ]
    aliased = [
        seen
        for seen in heap.seen.values()
        if seen.source and type(seen.thing) in heap.aliases_matter and not tape.refusal
    ]
    distinct = tuple(seen.source for seen in aliased if seen.source and not seen.is_fixed)
    results = (value.tensor for step in tape.steps for value in step.outputs() if value.tensor)
    return Capture(
        trace,
        tape.refusal,
        tuple(guards),
        tuple(heap.inputs[value] for value in trace.inputs) if trace else (),
        distinct,
        frozenset(id(seen.thing) for seen in aliased if seen.is_fixed and distinct),
        {seen.source: seen.thing for seen in tensors.outside.values() if seen.source},
        tuple(map(heap.operands().__getitem__, trace.inputs)) if trace else (),
        tensors.made_and_alive(),
        tuple(heap.weakly_held),
        tuple(recorder.cache_uses),
        tape.surroundings,
        tape.stacks,
        tape.entry_settings,
        frozenset(heap.read_ids()),
        frozenset(id(found) for value, found in heap.replaced.items() if recorder.symbols.is_free(value)),
        is_exact=settings.counts_saved_tensors(tape.entry_settings) or tensors.has_subclasses,
        work=sum(
            math.prod(info.shape) for info in (*results, *(value.tensor for value in tensors.outside if value.tensor))
        ),
    )

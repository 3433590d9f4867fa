"""Runs a trace with a probe after each step, and takes back whatever the run changed."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import statistics
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from tracer.trace import Trace, undo
from tracer.trace.ir import Call, Step, Value
from tracer.trace.runtime import Miss
from tracer.views.modes import modes_of
from tracer.views.stages import has_undo_log

_FEWEST_RUNS, _MOST_RUNS = 3, 25
_ENOUGH_SECONDS = 0.5


class Measurement(NamedTuple):
    calls: list[Call]
    seconds: list[float]  # For each call, the median of the runs.
    allocated: list[int]
    peak: int
    runs: int


def measure(trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Measurement:
    with contextlib.ExitStack() as stack:
        for mode, arguments in modes_of(trace):
            stack.enter_context(mode(*arguments))
        inputs = _inputs_for(trace, args, kwargs)
        if not has_undo_log(trace) and undo.needs_undo(trace):
            trace = undo.add_undo(trace)
        calls = [step for step in trace.steps if isinstance(step, Call)]
        memory = _Memory([*inputs, *trace.state.values()])
        _run(_probed(trace, memory.note, with_values=True), inputs)  # It also warms the kernels for the timing.
        runs = _time(trace, inputs)
    seconds = [statistics.median(samples) for samples in zip(*runs, strict=True)]
    return Measurement(calls, seconds, memory.allocated, memory.peak, len(runs))


def _inputs_for(trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if trace.guards is not None:
        return trace.guards.inputs_for(args, kwargs)
    if kwargs or len(args) != len(trace.inputs):
        names = ", ".join(trace.source.names[value] for value in trace.inputs)
        raise TypeError(f"this part of a trace takes its inputs by position: profile({names}).")
    return list(args)


def _time(trace: Trace, inputs: list[Any]) -> list[list[float]]:
    marks: list[float] = []
    devices = {value.tensor.device for step in trace.steps for value in step.outputs() if value.tensor}
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]

    def mark() -> None:
        for device in accelerators:
            torch.accelerator.synchronize(device)
        marks.append(time.perf_counter())

    timed = _probed(trace, mark, with_values=False)
    timed = dataclasses.replace(timed, steps=[Call(mark), *timed.steps])
    runs: list[list[float]] = []
    spent = 0.0
    while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and spent < _ENOUGH_SECONDS):
        marks.clear()
        _run(timed, inputs)
        runs.append([end - start for start, end in itertools.pairwise(marks)])
        spent += marks[-1] - marks[0]
    return runs


def _probed(trace: Trace, probe: Callable[..., None], *, with_values: bool) -> Trace:
    """`trace` with a call of `probe` after each of its own. It has no write-back, which would edit the caller's."""
    steps: list[Step] = []
    for step in trace.steps:
        steps.append(step)
        if isinstance(step, Call):
            # Its inputs too: they live until the call returns, so they count towards the peak.
            values = (*step.inputs(), *step.outputs()) if with_values else ()
            steps.append(Call(probe, values, site=step.site, contexts=step.contexts))
    built = {value for call in trace.write_back for value in call.outputs()}
    kept: list[Value] = [value for value in trace.outputs() if value not in built]
    return dataclasses.replace(trace, steps=steps, write_back=[], result=kept, guards=None)


def _run(trace: Trace, inputs: list[Any]) -> None:
    log: undo.UndoLog = []
    try:
        trace.function(*inputs, *[log] * has_undo_log(trace))
    except Miss as miss:
        where = miss.args[0].site
        remedy = "Call the wrapper with these arguments, and profile its last_trace."
        raise ValueError(f"these arguments take another path than this trace, at {where}. {remedy}") from None
    finally:
        undo.roll_back(log)


class _Memory:
    """Counts the storages that results bring with them, for as long as each lives."""

    def __init__(self, existing: Iterable[Any]) -> None:
        self.allocated: list[int] = []
        self.live = self.peak = 0
        self._seen = weakref.WeakSet(_storages(existing))

    def note(self, *results: Any) -> None:
        before = self.live
        for storage in _storages(results):
            if storage not in self._seen:
                self._seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes()).atexit = False
        self.allocated.append(self.live - before)
        self.peak = max(self.peak, self.live)

    def _release(self, size: int) -> None:
        self.live -= size


def _storages(things: Iterable[Any]) -> list[torch.UntypedStorage]:
    tensors = (thing for thing in things if isinstance(thing, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided]

"""The time and the memory that each call of a trace takes."""

from __future__ import annotations

import statistics
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from tracer.trace import Trace
from tracer.trace.interpreter import Interpreter
from tracer.trace.ir import Call, Step, Value, calls_in
from tracer.views.dry_run import DryRun

_FEWEST_RUNS, _MOST_RUNS = 3, 25
_ENOUGH_SECONDS = 0.2


class Measurement(NamedTuple):
    calls: list[Call]
    seconds: list[float]  # For each call, the median of the runs.
    allocated: list[int]
    peak: int
    runs: int


def measure(trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Measurement:
    dry_run, memory = DryRun(trace, args, kwargs, "profile"), _Memory()
    dry_run.run(memory)  # It also warms the kernels for the timing.
    devices = {value.tensor.device for step in dry_run.steps for value in step.outputs() if value.tensor}
    runs: list[list[float]] = []
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() < deadline):
        dry_run.run(timer := _Timer(devices))
        runs.append(timer.seconds)
    seconds = [statistics.median(samples) for samples in zip(*runs, strict=True)]
    return Measurement(list(calls_in(dry_run.steps)), seconds, memory.allocated, memory.peak, len(runs))


class _Timer(Interpreter):
    def __init__(self, devices: set[torch.device]) -> None:
        super().__init__({})
        self.seconds: list[float] = []
        self._accelerators = [device for device in devices if device.type not in ("cpu", "meta")]

    def invoke(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = time.perf_counter()
        result = target(*args, **kwargs)
        for device in self._accelerators:
            torch.accelerator.synchronize(device)
        self.seconds.append(time.perf_counter() - start)
        return result


class _Memory(Interpreter):
    """Counts the storages that results bring with them, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__({})
        self.allocated: list[int] = []
        self.live = self.peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def run(self, steps: Sequence[Step], keep: Iterable[Value] = ()) -> None:
        self._seen.update(_storages(self.variables.values()))
        super().run(steps, keep)

    def call(self, call: Call) -> None:
        super().call(call)
        before = self.live
        for storage in _storages(self.read(call.outputs())):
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

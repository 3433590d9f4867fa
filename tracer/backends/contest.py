"""Chooses among equivalent kernels by timing them on real calls, so no work is repeated and caches are as in use."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from tracer.backends.kernels.memory import HeapTrimmer
from tracer.trace import operators

Kernel = Callable[..., torch.Tensor]

FEWEST_TURNS = 2  # The first may pay for generating code.
FINAL_TURNS = 4  # For a kernel that is close to the lead.
MOST_TURNS = 8
AGREEMENT = 1.1  # Noise only adds time, so two best times this close were not disturbed.
CLOSE = 1.15
HOPELESS = 1.6
MARGIN = 1.03  # By which a kernel must beat eager's.
FIRST_REIGN = 512  # Calls until a rematch, which corrects a choice made while the machine was busy.
REIGN_GROWTH = 8
LONG_TURN = 3e-4  # Seconds. From here on, what a call costs in itself no longer decides the order.
BEATEN = 1.4
DEFEATS_TO_SIT_OUT = 2


def _finest_clock() -> Callable[[], float]:
    """The thread's own time leaves out what other processes take, but some systems count it in whole ticks."""
    readings = {time.thread_time_ns() for _ in range(64)}
    return time.thread_time if len(readings) > 4 else time.perf_counter


clock = _finest_clock()
_heap = HeapTrimmer()


class Form:
    """How kernels fared against the same rivals on other shapes. One that always lost by far waits for a rematch."""

    def __init__(self) -> None:
        self._ratios: dict[str, list[float]] = defaultdict(list)  # Of its time to the fastest kernel's.

    def note(self, kernel: Kernel, ratio: float) -> None:
        self._ratios[kernel.__name__].append(ratio)

    def is_poor(self, kernel: Kernel) -> bool:
        ratios = self._ratios[kernel.__name__]
        return len(ratios) >= DEFEATS_TO_SIT_OUT and min(ratios) > BEATEN


class Contest:
    """The kernels for one class of shapes take turns until one has won. The first is eager's."""

    def __init__(self, kernels: list[Kernel], form: Form | None = None) -> None:
        self.eager = kernels[0]
        self.winner = self.eager if len(kernels) == 1 else None
        self.times: dict[Kernel, list[float]] = {kernel: [] for kernel in kernels}  # For a unit of work, best first.
        self.calls_left = math.inf if self.winner else 0  # That go to the winner without being timed.
        self._reign = FIRST_REIGN
        self._next = self.eager
        self._form = form  # Dropped if the turns are short.
        self._lock = threading.Lock()

    def take_turn(self, work: float, args: tuple[Any, ...]) -> torch.Tensor:
        with self._lock:
            if self.winner and self.calls_left <= 0:
                self.winner, self.times = None, {kernel: times[:1] for kernel, times in self.times.items()}
            kernel = self._next
        start = clock()
        try:
            result = kernel(*args)
        except RuntimeError:
            if kernel is self.eager:
                raise
            result = self.eager(*args)  # If this raises too, the arguments are at fault, not the kernel.
            self.record(kernel, None)
        else:
            seconds = clock() - start
            if kernel is self.eager and seconds < LONG_TURN:
                self._form = None
            self.record(kernel, seconds / work)
            if seconds >= LONG_TURN:
                _heap.trim_if_due()
        return result

    def record(self, kernel: Kernel, seconds: float | None) -> None:
        """Note one turn of `kernel`, or with None that this machine cannot run it."""
        with self._lock:
            if self.winner or kernel not in self.times:
                return
            if seconds is None:
                del self.times[kernel]
            else:
                self.times[kernel] = sorted([*self.times[kernel], seconds])
            lead = min((times[0] for times in self.times.values() if times), default=0.0)
            if waiting := [kernel for kernel in self.times if self._needs_turn(kernel, lead)]:
                self._next = min(waiting, key=lambda kernel: len(self.times[kernel]))
            else:
                self._decide(lead)

    def _decide(self, lead: float) -> None:
        best = {kernel: times[0] for kernel, times in self.times.items() if times}
        self.winner = min(best, key=best.__getitem__) if best[self.eager] > lead * MARGIN else self.eager
        self._next, self.calls_left, self._reign = self.winner, self._reign, self._reign * REIGN_GROWTH
        if (form := self._form) and lead:
            for kernel, seconds in best.items():
                form.note(kernel, seconds / lead)

    def _needs_turn(self, kernel: Kernel, lead: float) -> bool:
        times = self.times[kernel]
        if (form := self._form) and self._reign == FIRST_REIGN and form.is_poor(kernel):
            if not times:
                return kernel is self.eager
            if times[0] > lead * BEATEN:
                return False
        if len(times) < FEWEST_TURNS:
            return True
        if len(times) < FINAL_TURNS and (times[0] < lead * CLOSE or kernel is self.eager):
            return True
        gives_up = times[0] > lead * HOPELESS and len(times) >= FINAL_TURNS and kernel is not self.eager
        return times[1] > times[0] * AGREEMENT and len(times) < MOST_TURNS and not gives_up


class ShapeClass(NamedTuple):
    """Calls that share one choice of kernel, in every trace of the process."""

    operation: str
    details: Hashable  # Whatever else is the same in all of them, such as dtypes and strides.
    threads: int
    most_rows: int  # A power of two; the class holds the calls with more than half as many.


_contests: dict[ShapeClass, Contest] = {}
_forms: dict[Hashable, Form] = defaultdict(Form)


@functools.cache
def tuned(
    operation: str, details: Any, row_size: int, threads: int, entrants: Callable[[Any, int], list[Kernel]]
) -> Kernel:
    """A function that runs the fastest of `entrants(details, most_rows)` for the rows in its first argument."""

    @functools.lru_cache(maxsize=256)
    def contest_for(size: int) -> Contest:
        rows = size // row_size
        shapes = ShapeClass(operation, details, threads, rows and 1 << (rows - 1).bit_length())
        if shapes not in _contests:
            kernels = entrants(details, shapes.most_rows)
            form = _forms[threads, *(kernel.__name__ for kernel in kernels)]
            _contests.setdefault(shapes, Contest(kernels if rows else kernels[:1], form))
        return _contests[shapes]

    def run(*args: Any) -> torch.Tensor:
        size = args[0].numel()
        contest = contest_for(size)
        if contest.calls_left > 0 and (winner := contest.winner):
            contest.calls_left -= 1
            return winner(*args)
        return contest.take_turn(size / row_size + _ROWS_TO_READ_WEIGHTS, args)

    run.__name__ = run.__qualname__ = operation
    return operators.kernel(run)


_ROWS_TO_READ_WEIGHTS = 12  # A call's fixed cost, in rows. It makes times at different sizes comparable.


class Choice(NamedTuple):
    operation: str
    most_rows: int
    kernel: str | None  # None while the kernels are still taking turns.
    speed_up: float  # Over eager's kernel.


def choices() -> list[Choice]:
    """The kernel chosen for each class of shapes that this process has met."""
    found = []
    for shapes, contest in list(_contests.items()):
        winner, times = contest.winner, contest.times
        speed_up = times[contest.eager][0] / times[winner][0] if winner and times[winner] else 1.0
        found.append(Choice(shapes.operation, shapes.most_rows, winner.__name__ if winner else None, speed_up))
    return found

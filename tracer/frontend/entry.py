"""One entry of a cache: guards and a trace, joined into the function that a hit runs."""

from __future__ import annotations

import logging
import traceback
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from tracer import backends
from tracer.backends import rounding
from tracer.frontend.ledger import Counts
from tracer.guards import Guards
from tracer.record import Capture, Refusal, comes_from_outside, interrupts
from tracer.trace import Trace, runtime, undo
from tracer.trace.failure import failed_trace
from tracer.trace.ir import Call, Check, Step
from tracer.trace.runtime import Miss

logger = logging.getLogger("tracer")
Hit = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Options(NamedTuple):
    """What `jit` was given besides its target."""

    backend: backends.Backend = "auto"
    strict: bool = False
    mode: str | None = None
    options: backends.Options | None = None


class Stop:
    """What a hit returns in place of a result. Nothing that lasts has happened, so the call can start afresh."""

    def __init__(
        self,
        check: Check | None = None,
        found: Any = None,
        error: BaseException | None = None,
        wasted: int = 0,
        interrupted_at: frozenset[tuple[str, int]] | None = None,
    ) -> None:
        self.check, self.found, self.error = check, found, error
        self.wasted = wasted  # How many steps had run.
        self.interrupted_at = interrupted_at  # If `error` came from outside, with the lines whose handlers must see it.

    @property
    def answer(self) -> Hashable:
        """What the check found, as part of a key."""
        return self.found if type(self.found) is int else repr(self.found)


MISSED = Stop()  # A guard failed.


class _Progress(NamedTuple):
    """How far a replay had come when it raised."""

    trace: Trace
    step: Step | None
    is_committed: bool


def _progress_at(trace: Trace, line: int, error: BaseException) -> _Progress:
    lines, step = trace.source.lines, trace.source.lines[line - 1].step
    is_committed = any(isinstance(each.step, Call) and each.step.target is runtime.commit for each in lines[:line])
    is_writing_back = step is None and bool(trace.write_back) and type(error) is not Miss
    return _Progress(trace, step, is_committed or is_writing_back)


class Fallback:
    """Stands for the calls that go the way of one which could not be recorded."""

    def __init__(self, capture: Capture, refusal: Refusal, attempts: int) -> None:
        self.guards, self.refusal, self.attempts = Guards(capture), refusal, attempts
        # It is tried again with exponential back-off, so that replay resumes once the cause is gone.
        self.calls_to_wait = 8 ** min(attempts, 5)
        self._matches: Hit | None = None

    def matches(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        self._matches = self._matches or self.guards.compile(lambda _: ["return True"], {"MISSED": False})
        return self._matches(args, kwargs)


class Entry:
    """A trace with its guards. `hit(args, kwargs)` gives the result of the call, or a `Stop`."""

    def __init__(
        self, capture: Capture, key: Any, options: Options, counts: Counts, on_error: Callable[[Trace], None]
    ) -> None:
        assert capture.trace
        self.guards, self._counts, self._on_error = Guards(capture), counts, on_error
        self.recorded = capture.trace.guarded(self.guards, key)
        self.options = Options("python") if capture.is_exact else options
        self.hit: Hit = self._first_try
        self.is_compiled = self.was_hit = False
        self.number = self.last_used = 0
        self.work, self._cache_uses = capture.work, capture.cache_uses
        self._surroundings, self._stacks = capture.surroundings, capture.stacks
        self._needs_undo = undo.needs_undo(capture.trace)  # A write to an argument comes before a check.
        self.trace = self._plain = self._with_undo(self.recorded)
        self._started: dict[int, tuple[Any, Trace]] = {}  # By the id of the code, with the function that keeps it.
        self._places = {id(step.origin): at for at, step in enumerate(self.recorded.steps) if type(step) is Check}

    def _with_undo(self, trace: Trace) -> Trace:
        return undo.add_undo(trace) if self._needs_undo else trace

    def _first_try(self, args: Any, kwargs: Any) -> Any:
        """Compiling waits until here, since many traces of a first call are never looked at again."""
        namespace = {"MISSED": MISSED, "run": self._first_run, "stopped": self._stopped, "counts": self._counts}
        self.hit = self.guards.compile(self._ending, {**namespace, "uses": self._cache_uses})
        self.is_compiled = True
        return self.hit(args, kwargs)

    def _ending(self, inputs: list[str]) -> list[str]:
        arguments = ", ".join([*inputs, "log"] if self._needs_undo else inputs)
        return [
            *(["log = []"] if self._needs_undo else []),
            f"try: result = run({arguments})",
            "except BaseException as error:",
            f"    if (result := stopped(error, {arguments})) is error: raise",
            "    return result",
            *(["for found in uses: found()"] if self._cache_uses else []),
            "counts.hits += 1",
            "return result",
        ]

    def round_as_hits(self, capture: Capture) -> None:
        """Call it once the call that `capture` shows has returned."""
        if self.options.backend == "auto" and rounding.is_worth_redoing(self.recorded):
            self._optimise()
            rounding.redo(self.recorded, self.trace, capture.operands, capture.results)

    def _optimise(self) -> None:
        if self.trace is self._plain and self.options.backend != "python":
            backend, _, mode, options = self.options
            try:
                optimised = backends.optimise(self.recorded, backend, mode, options)
                self.trace = self._plain if optimised is self.recorded else self._with_undo(optimised)
            except Exception as error:
                if interrupts(error):
                    raise
                self._drop_backend(error)

    def _first_run(self, *inputs: Any) -> Any:
        self._optimise()
        run = self._function_of(self.trace)
        result = run(*inputs)
        self.hit.__globals__["run"], self.was_hit = run, True
        return result

    def _function_of(self, trace: Trace) -> Callable[..., Any]:
        """Threads that have their first hits together may each make a trace or a function of their own."""
        function = trace.function
        self._started[id(function.__code__)] = function, trace
        return function

    def _progress(self, error: BaseException) -> _Progress:
        for frame, line in traceback.walk_tb(error.__traceback__):
            if id(frame.f_code) in self._started:
                return _progress_at(self._started[id(frame.f_code)][1], line, error)
        # Either it never started, or it had returned when an interrupt came.
        return _Progress(self.trace, None, bool(self._started) and not isinstance(error, Miss))

    def _stopped(self, error: BaseException, *inputs: Any) -> Any:
        """What a hit gives after its trace raised: a `Stop`, or `error` itself if that is the caller's."""
        trace, step, is_committed = progress = self._progress(error)
        if self._needs_undo and not is_committed:
            undo.roll_back(inputs[-1])
        if type(error) is Miss and not is_committed:
            check, found = error.args
            return Stop(check, found, wasted=self._places.get(id(check.origin), 0) if check else len(trace.steps))
        runs_other_code = (isinstance(step, Call) and step.eager) or self.options.backend not in ("auto", "python")
        is_from_outside = (interrupts if runs_other_code else comes_from_outside)(error)
        if step and not is_committed and is_from_outside and (lines := self._surroundings.lines_to_handle(step.site)):
            return Stop(error=error, interrupted_at=lines)
        if is_committed or is_from_outside or not isinstance(error, Exception):
            return self._ended_by(error, progress)
        return Stop(error=error) if trace is self._plain else self._without_backend(error, inputs)

    def _ended_by(self, error: BaseException, progress: _Progress) -> BaseException:
        """Counts a replay whose error is the caller's."""
        self._count_hit(has_used_caches=progress.is_committed)
        self._on_error(failed_trace(progress.trace, error))
        if progress.step:
            self._stacks.add_to_traceback(error, progress.step.site)
        return error

    def _count_hit(self, *, has_used_caches: bool) -> None:
        self._counts.hits += 1
        for found in self._cache_uses if has_used_caches else ():
            found()

    def _without_backend(self, error: Exception, inputs: tuple[Any, ...]) -> Any:
        """The recorded calls tell whether the arguments or the backend are at fault."""
        try:
            result = self._function_of(self._plain)(*inputs)
        except BaseException as plain_error:
            progress = self._progress(plain_error)
            if progress.is_committed or interrupts(plain_error):
                raise self._ended_by(plain_error, progress) from None
            if self._needs_undo:
                undo.roll_back(inputs[-1])
            return Stop(*plain_error.args) if type(plain_error) is Miss else Stop(error=error)
        self._drop_backend(error)
        self._count_hit(has_used_caches=True)
        return result

    def _drop_backend(self, error: Exception) -> None:
        logger.debug("the backend failed", exc_info=error)
        name = getattr(self.options.backend, "__name__", self.options.backend)
        self.options, self.trace = Options("python"), self._plain
        if self.is_compiled:
            self.hit.__globals__["run"] = self._first_run
        message = f"tracer: the {name!r} backend failed on {self.recorded.name}, whose recorded calls run instead"
        warnings.warn(f"{message}: {type(error).__name__}: {error}", RuntimeWarning, stacklevel=2)

"""One entry of a cache: guards and a trace, joined into the function that a hit runs."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from typing import Any

from tracer import backends
from tracer.frontend.guards import Guards
from tracer.frontend.ledger import Ledger
from tracer.record import Recording, settings
from tracer.record.refusal import Refusal
from tracer.trace import Trace, tidy, undo
from tracer.trace.ir import Check
from tracer.trace.runtime import Miss

PLAIN_CALLS = 3  # Before the default backend sets to work: most functions that get that far are called many more times.
_LARGE_SHARE = 0.5
logger = logging.getLogger("tracer")


class Stop:
    """What a hit returns in place of a result."""

    def __init__(self, check: Check | None = None, found: Any = None, error: Exception | None = None) -> None:
        self.check, self.found, self.error = check, found, error


MISSED = Stop()  # A guard failed, and nothing was run.
MATCHED = Stop()  # The guards of an `EagerEntry` hold.


class Entry:
    def __init__(self, recording: Recording) -> None:
        self.guards = Guards(recording)
        self.hit: Callable[[Any, Any], Any] = self._first_try
        self.is_compiled = False

    def _first_try(self, args: Any, kwargs: Any) -> Any:
        """Compiling waits until here, since many traces of a first call are never looked at again."""
        self.hit = self.guards.compile(self._ending(), self._namespace())
        self.is_compiled = True
        return self.hit(args, kwargs)

    def _ending(self) -> list[str]:
        raise NotImplementedError

    def _namespace(self) -> dict[str, Any]:
        return {"MISSED": MISSED}


class EagerEntry(Entry):
    """Stands for calls that could not be recorded. They are tried again, less and less often."""

    def __init__(self, recording: Recording, refusal: Refusal, attempts: int) -> None:
        super().__init__(recording)
        self.refusal, self.attempts = refusal, attempts
        self.calls_to_wait = 4 ** (attempts - 1) - 1 if attempts > 2 else 0

    def _ending(self) -> list[str]:
        return ["return result"]

    def _namespace(self) -> dict[str, Any]:
        return {**super()._namespace(), "result": MATCHED}


class TraceEntry(Entry):
    def __init__(self, recording: Recording, name: str, backend: backends.Backend, ledger: Ledger) -> None:
        super().__init__(recording)
        self.backend, self.ledger, self.number = backend, ledger, ledger.traces
        self.recorded = tidy.hoist_checks(tidy.drop_unused_numbers(_trace_of(recording, name, self.guards)))
        self.answers = {
            step.origin.decisions: step.expected
            for step in self.recorded.steps
            if type(step) is Check and step.origin.decisions is not None
        }
        self._is_under_hooks = settings.counts_saved_tensors(self.recorded.settings)
        if self._is_under_hooks:
            self.backend = "python"
        self._needs_undo = undo.needs_undo(self.recorded) and not self._is_under_hooks
        self.trace = self._plain = self._with_undo(self.recorded)

    def _with_undo(self, trace: Trace) -> Trace:
        return undo.add_undo(trace) if self._needs_undo else trace

    def _ending(self) -> list[str]:
        inputs = [*self.guards.variables.values(), *["log"] * self._needs_undo]
        return [
            *["log = []"] * self._needs_undo,
            f"try: result = run({', '.join(inputs)})",
            f"except Exception as error: return stopped(error, {', '.join(inputs)})",
            "ledger.hits += 1",
            "return result",
        ]

    def _namespace(self) -> dict[str, Any]:
        return {**super()._namespace(), "run": self._run_while_new, "stopped": self._stopped, "ledger": self.ledger}

    def _run_while_new(self, *inputs: Any) -> Any:
        if self.backend != "auto" or self.ledger.hits + self.ledger.misses >= PLAIN_CALLS:
            try:
                optimised = backends.optimise(self.recorded, self.backend)
            except Exception as error:
                self._warn(error)
                optimised = self.recorded
            self._install(self._plain if optimised is self.recorded else self._with_undo(optimised))
        return self.trace.function(*inputs)

    def _install(self, trace: Trace) -> None:
        self.trace = trace
        self.hit.__globals__["run"] = trace.function

    def _stopped(self, error: Exception, *inputs: Any) -> Any:
        """Take back what the trace did, so that the call can start afresh."""
        if self._is_under_hooks:
            raise error
        if self._needs_undo:
            undo.roll_back(inputs[-1])
        if type(error) is Miss:
            return Stop(*error.args)
        if self.trace is self._plain:
            return Stop(error=error)
        # The recorded calls tell whether the arguments or the backend are at fault.
        try:
            result = self._plain.function(*inputs)
        except Exception as plain_error:
            if self._needs_undo:
                undo.roll_back(inputs[-1])
            return Stop(*plain_error.args) if type(plain_error) is Miss else Stop(error=plain_error)
        self._warn(error)
        self._install(self._plain)
        self.ledger.hits += 1
        return result

    def _warn(self, error: Exception) -> None:
        logger.debug("the backend failed", exc_info=error)
        name = getattr(self.backend, "__name__", self.backend)
        message = f"tracer: the {name!r} backend failed on {self.recorded.name}, whose recorded calls run instead"
        warnings.warn(f"{message}: {type(error).__name__}: {error}", RuntimeWarning, stacklevel=2)


def _trace_of(recording: Recording, name: str, guards: Guards) -> Trace:
    tape = recording.tape
    for module, size in tape.module_sizes:
        module.is_large = size > _LARGE_SHARE * len(tape.steps)
    return Trace(
        name,
        list(guards.variables),
        guards.fixed,
        tape.steps,
        recording.write_back,
        recording.result,
        draws_random=recording.draws_random,
        generators=list(recording.observer.operations.generators),
        settings=tape.entry_settings,
        guards=guards,
    )

"""The cache that the user calls: it counts and reports each call, and splits those that it cannot replay."""

from __future__ import annotations

import logging
import types
from typing import Any

from tracer.frontend.cache import Cache
from tracer.frontend.entry import Entry, Hit, Options, Stop
from tracer.frontend.family import Family
from tracer.frontend.key import ParameterNames
from tracer.frontend.ledger import Event, logger
from tracer.frontend.split import Splitter
from tracer.frontend.split_hooks import thread
from tracer.record import Callee, Refusal, is_own, warn_past_tracer

_CALLS_BEFORE_WARNING = 20


class NotReplayableError(RuntimeError):
    """Raised under `strict=True` for a call that cannot be replayed whole."""


class Jit:
    """All that is behind one wrapper: its family, the caches that the user calls, and the parts of split calls."""

    def __init__(self, options: Options) -> None:
        self.family = Family(options)
        self.splitter = Splitter(self.family)
        self.roots: list[Root] = []

    def entries(self, *, with_parts: bool = True) -> list[Entry]:
        """Oldest first."""
        caches = [*self.roots, *(self.splitter.parts.values() if with_parts else ())]
        return sorted((entry for cache in caches for entry in cache.entries), key=lambda entry: entry.number)

    def reset(self) -> None:
        self.family.clear()
        self.splitter = Splitter(self.family)
        for root in self.roots:
            root.clear()


class Root(Cache):
    """The cache of a function or module that was given to `jit`."""

    def __init__(self, function: Any, name: str, jit: Jit) -> None:
        super().__init__(Callee(function, name, ParameterNames(function)), jit.family)
        self.jit = jit
        jit.roots.append(self)
        jit.family.counts.append(self.counts)

    def miss(self, tried: Hit, first: Stop, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self.search(tried, first, args, kwargs)
        except Exception as error:
            error.__traceback__ = _without_own_frames(error.__traceback__)
            raise

    def run_unrecorded(self, refusal: Refusal | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if refusal is None or refusal.is_set_up and not refusal.site.file:
            return self.callee.function(*args, **kwargs)
        self._refuse_if_strict(refusal)
        replayed = thread.parts_replayed
        self.jit.splitter.keep_marked(refusal.callees)
        try:
            return self.jit.splitter.run(self.callee.function, args, kwargs)
        finally:
            self._count(refusal, is_partial=thread.parts_replayed != replayed)

    def on_refusal(self, refusal: Refusal, *, lasts: bool) -> None:
        if not lasts:
            return self.family.ledger.note_refusal("set-up", self.callee.name, refusal)
        self.jit.splitter.mark(refusal.callees)
        if self.is_recording:
            self._refuse_if_strict(refusal)
            self._count(refusal, is_partial=False)
        return None

    def on_trace(self, entry: Entry, event: Event, args: tuple[Any, ...]) -> bool:
        self.family.ledger.note(event)
        return True

    def _refuse_if_strict(self, refusal: Refusal) -> None:
        if self.family.options.strict:
            self.family.ledger.eager_calls += 1
            self.family.ledger.note_refusal("eager", self.callee.name, refusal)
            raise NotReplayableError(f"{self.callee.name} cannot be replayed: {refusal}")

    def _count(self, refusal: Refusal, *, is_partial: bool) -> None:
        family, ledger = self.family, self.family.ledger
        ledger.partial += is_partial
        ledger.eager_calls += not is_partial
        ledger.note_refusal("split" if is_partial else "eager", self.callee.name, refusal)
        if family.has_warned or is_partial or refusal.remedy.startswith("Nothing is needed:"):
            return
        stats = family.stats()
        if stats.calls >= _CALLS_BEFORE_WARNING and not stats.hits and not stats.partial:
            self._warn(f"has replayed nothing in {stats.calls} calls", refusal)
        elif self.policy.has_given_up:
            self._warn("now runs eagerly where no trace fits", refusal)

    def _warn(self, finding: str, refusal: Refusal) -> None:
        self.family.has_warned = True
        warn_past_tracer(f"tracer: {self.callee.name} {finding}: {refusal}", RuntimeWarning)


def _without_own_frames(trail: types.TracebackType | None) -> types.TracebackType | None:
    """An exception that tracer itself raised keeps its frames."""
    kept, last = [], None
    entry = trail
    while entry is not None:
        if not is_own(entry.tb_frame.f_code.co_filename):
            kept.append(entry)
        entry = entry.tb_next
    for entry in reversed(kept):
        last = types.TracebackType(last, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return last if kept and not logger.isEnabledFor(logging.DEBUG) else trail

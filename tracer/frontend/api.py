"""`jit`, and the functions that look at what it returns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from tracer import backends
from tracer.frontend.explanation import Explanation
from tracer.frontend.ledger import Stats
from tracer.frontend.wrappers import family_of, wrap
from tracer.views import Trace

Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def jit(target: Target, /, backend: backends.Backend = "auto", strict: bool = False) -> Target: ...
@overload
def jit(*, backend: backends.Backend = "auto", strict: bool = False) -> Callable[[Target], Target]: ...
def jit(target: Any = None, /, backend: backends.Backend = "auto", strict: bool = False) -> Any:
    """A function or module that behaves as `target` does, and replays a recorded call where it can.

    `backend` is "auto" (the fastest kernels that need no compiler), "python" (exactly the recorded calls), or a
    `torch.compile` backend such as "inductor", by name or as a callable. With `strict`, a call that cannot be
    replayed raises `NotReplayableError` instead of running eagerly.
    """
    backends.check_backend(backend)
    if target is None:
        return functools.partial(jit, backend=backend, strict=strict)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(wrap(target.__func__, backend, strict))
    if not callable(target):
        raise TypeError(f"tracer.jit takes a function or an nn.Module, not a {type(target).__name__}.")
    return wrap(target, backend, strict)


def stats(fast: Any) -> Stats:
    """How the calls of `fast` were served."""
    return family_of(fast).ledger.stats()


def traces(fast: Any) -> list[Trace]:
    """The cached traces of `fast`, oldest first."""
    entries = [entry for cache in family_of(fast).caches for entry in cache.entries]
    return [Trace.of(entry.trace) for entry in sorted(entries, key=lambda entry: entry.number)]


def last_trace(fast: Any) -> Trace:
    """The trace that `fast` last recorded or replayed."""
    family = family_of(fast)
    if family.set_up_trace:
        return Trace.of(family.set_up_trace)
    if family.latest and family.latest.entries:
        return Trace.of(family.latest.entries[0].trace)
    why = f"\n{explain(fast)}" if family.ledger.misses else " Call it first."
    raise LookupError(f"no call has been traced yet.{why}")


def explain(fast: Any) -> Explanation:
    """Why `fast` traced again, and why it ran eagerly, each time that it did."""
    ledger = family_of(fast).ledger
    return Explanation(ledger.stats(), dict(ledger.events), ledger.events_left_out)


def reset(fast: Any) -> None:
    """Drop the traces of `fast`, its counts and all that it has learnt."""
    family = family_of(fast)
    for cache in list(family.caches):
        cache.clear()
    family.set_up_trace = None
    family.ledger.clear()

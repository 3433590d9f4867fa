"""`jit`, and the functions that look at what it returns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast, overload

import torch

from tracer import backends, hf
from tracer.frontend.explanation import Explanation
from tracer.frontend.ledger import Stats
from tracer.frontend.module_classes import extra_members
from tracer.frontend.wrappers import jit_of, wrap
from tracer.views import Trace

extra_members.append(hf.overrides)


@overload
def jit[Target: Callable[..., Any]](
    target: Target,
    /,
    backend: backends.Backend = "auto",
    strict: bool = False,
    *,
    mode: str | None = None,
    options: backends.Options | None = None,
) -> Target: ...
@overload
def jit[Target: Callable[..., Any]](
    *,
    backend: backends.Backend = "auto",
    strict: bool = False,
    mode: str | None = None,
    options: backends.Options | None = None,
) -> Callable[[Target], Target]: ...
def jit(
    target: Any = None,
    /,
    backend: backends.Backend = "auto",
    strict: bool = False,
    *,
    mode: str | None = None,
    options: backends.Options | None = None,
) -> Any:
    """A function or module that behaves as `target` does, and replays a recorded call where it can.

    `backend` is "auto" (the fastest kernels that need no compiler), "python" (exactly the recorded calls), or a
    `torch.compile` backend such as "inductor", by name or as a callable, which is given `mode` and `options`. With
    `strict`, a call that cannot be replayed whole raises `NotReplayableError` instead of being split.
    """
    backends.check_backend(backend, mode, options)
    if target is None:
        return functools.partial(jit, backend=backend, strict=strict, mode=mode, options=options)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(wrap(target.__func__, backend, strict, mode, options))
    if not callable(target):
        raise TypeError(f"tracer.jit takes a function or an nn.Module, not a {type(target).__name__}.")
    return wrap(target, backend, strict, mode, options)


def eager[Target: Callable[..., Any]](function: Target) -> Target:
    """`function`, marked to run always as Python, once and in its place. A jitted call is split around it."""
    if not callable(function):
        raise TypeError(f"tracer.eager takes a function, not a {type(function).__name__}.")
    if isinstance(function, torch.nn.Module):
        function.forward = eager(function.forward)
        return function

    @functools.wraps(function, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(run)["__eager__"] = True
    return cast(Target, run)


def stats(fast: Any) -> Stats:
    """How the calls of `fast` were served."""
    return jit_of(fast).family.stats()


def traces(fast: Any) -> list[Trace]:
    """The cached traces of `fast` and of the parts of its split calls, oldest first."""
    return [Trace.of(entry.trace) for entry in jit_of(fast).entries()]


def last_trace(fast: Any) -> Trace:
    """The trace that `fast` last recorded or replayed. After a call has raised, its steps up to the error."""
    family = jit_of(fast).family
    trace = family.failed_trace or (family.latest and family.latest.trace)
    if trace:
        return Trace.of(trace)
    why = f"\n{explain(fast)}" if family.stats().misses else " Call it first."
    raise LookupError(f"no call has been traced yet.{why}")


def explain(fast: Any) -> Explanation:
    """Why `fast` traced again, and why it split a call or ran it eagerly, each time that it did."""
    family = jit_of(fast).family
    return Explanation(family.stats(), dict(family.ledger.events), family.ledger.events_left_out)


def reset(fast: Any) -> None:
    """Drop the traces of `fast`, its counts and all that it has learnt."""
    jit_of(fast).reset()

"""Running a trace so that the caller's tensors, objects and random stream stay as they were."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from tracer.trace import Trace, operators
from tracer.trace.interpreter import Interpreter, entered
from tracer.trace.ir import Check, Step, Value, calls_in
from tracer.trace.runtime import Miss
from tracer.trace.source import origin_of
from tracer.views.modes import modes_of
from tracer.views.stages import before_backend, only_edits_an_object, without_undo_log


class DryRun:
    """One call of a trace, which can be run any number of times, each on new copies of what it writes to."""

    def __init__(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any], view: str) -> None:
        """`view` is the name of the method that the user called."""
        self.trace = trace = without_undo_log(trace)
        failed = trace.failure and trace.failure.step
        self.steps = [step for step in trace.steps if step is not failed and not only_edits_an_object(step)]
        self._view = view
        with entered(modes_of(trace)):
            self.outside = {**trace.state, **dict(zip(trace.inputs, self._inputs(args, kwargs), strict=True))}
        self._written = [self.outside[value] for value in written_memory(self.steps) if value in self.outside]
        self._draws = any(call.eager or operators.draws_random(call) for call in calls_in(self.steps))

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        trace = self.trace
        if trace.guards is not None:
            return trace.guards.inputs_for(args, kwargs)
        if kwargs or len(args) != len(trace.inputs):
            names = ", ".join(trace.source.names[value] for value in trace.inputs)
            raise TypeError(f"this part of a trace takes its inputs by position: {self._view}({names}).")
        return args

    def run(self, interpreter: Interpreter) -> None:
        built = {value for call in self.trace.write_back for value in call.outputs()}
        try:
            with entered(modes_of(self.trace)), self._forked_random():
                interpreter.variables = self._variables()
                interpreter.run(self.steps, keep=set(self.trace.outputs()) - built)
        except Miss as miss:
            raise ValueError(
                f"these arguments take another path than this trace, at {origin_of(miss.args[0])}. "
                f"Call the wrapper with them, and then use last_trace(fast).{self._view}(...)."
            ) from None
        finally:
            interpreter.variables = {}

    def _forked_random(self) -> contextlib.AbstractContextManager[None]:
        tensors = [value.tensor for step in self.steps for value in step.outputs() if value.tensor and self._draws]
        devices = {info.device for info in tensors if info.device.type not in ("cpu", "meta")}
        kind = next(iter(devices)).type if devices else "cpu"
        return torch.random.fork_rng(list(devices), enabled=self._draws, device_type=kind)

    def _variables(self) -> dict[Value, Any]:
        """Tensors that share memory with a written one share its copy."""
        storages = {_storage_of(tensor): None for tensor in self._written}
        memory = {storage: storage.clone() for storage in storages if storage is not None}
        written = set(map(id, self._written))
        copies: dict[int, Any] = {}
        for thing in self.outside.values():
            if id(thing) in copies:
                continue
            if isinstance(thing, torch.Generator):
                copies[id(thing)] = torch.Generator(thing.device).set_state(thing.get_state())
            elif written and isinstance(thing, torch.Tensor) and (id(thing) in written or _storage_of(thing) in memory):
                copies[id(thing)] = _copy(thing, memory.get(_storage_of(thing)))  # type: ignore[arg-type]
        return {value: copies.get(id(thing), thing) for value, thing in self.outside.items()}


def fits(trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the guards and the checks of `trace` hold for this call."""
    try:
        dry_run = DryRun(before_backend(trace), args, kwargs, "values")
        checks = [place for place, step in enumerate(dry_run.steps) if isinstance(step, Check)]
        del dry_run.steps[max(checks, default=-1) + 1 :]
        dry_run.run(Interpreter({}))
    except ValueError:
        return False
    return True


def written_memory(steps: Sequence[Step]) -> set[Value]:
    """The values that these steps write to, and those that may share memory with them."""
    written: set[Value] = set()
    for call in reversed(list(calls_in(list(steps)))):
        written.update(call.writes)
        if written and not written.isdisjoint(call.outputs()):
            written.update(call.inputs() if call.eager else operators.may_alias(call))
    return written


def _storage_of(thing: Any) -> torch.UntypedStorage | None:
    is_plain = type(thing) in (torch.Tensor, torch.nn.Parameter) and thing.layout is torch.strided
    return thing.untyped_storage() if is_plain and not thing.is_nested and not thing.is_quantized else None


def _copy(tensor: torch.Tensor, storage: torch.UntypedStorage | None) -> torch.Tensor:
    if storage is None or tensor.is_conj() or tensor.is_neg():
        copy = tensor.detach().clone()
    else:
        copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    if not tensor.is_leaf:  # Autograd forbids writes to a leaf.
        return copy.requires_grad_().clone()
    copy.grad = None if tensor.grad is None else tensor.grad.clone()
    return copy.requires_grad_(tensor.requires_grad)

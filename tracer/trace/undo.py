"""Taking back the writes to arguments that precede a failed check. Only the elements written are kept."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch

from tracer import torch_private
from tracer.trace import operators, runtime
from tracer.trace.ir import Call, Step, Value, calls_in
from tracer.trace.trace import Trace

UndoLog = list[tuple[Any, ...]]  # Each entry is a function and its arguments.
_BY_SLICES = ("index_copy_", "index_add_", "index_fill_")


def roll_back(log: UndoLog) -> None:
    while log:
        restore, *args = log.pop()
        restore(*args)


def save(log: UndoLog, tensor: torch.Tensor) -> None:
    """Keep the contents of `tensor`, with their autograd history."""
    _log_write(log, tensor, torch.Tensor.copy_, tensor.clone())


def save_items(log: UndoLog, tensor: torch.Tensor, index: Any) -> None:
    _log_write(log, tensor, operator.setitem, _copy_of_index(index), tensor[index].clone())


def _copy_of_index(index: Any) -> Any:
    """The trace may go on to write to it."""
    if type(index) in (tuple, list):
        return type(index)(map(_copy_of_index, index))
    if type(index) is slice:
        return slice(*_copy_of_index((index.start, index.stop, index.step)))
    return index.clone() if isinstance(index, torch.Tensor) else index


def save_slices(log: UndoLog, tensor: torch.Tensor, dim: int, index: torch.Tensor) -> None:
    _log_write(
        log, tensor, torch.Tensor.index_copy_, dim, index.to(torch.int64, copy=True), tensor.index_select(dim, index)
    )


def save_layout(log: UndoLog, tensor: torch.Tensor) -> None:
    """Keep the sizes, strides, storage and `requires_grad` of `tensor`."""
    log.append((_restore_layout, tensor, tensor.detach(), tensor.requires_grad, torch_private.version_of(tensor)))


def save_attribute(log: UndoLog, tensor: torch.Tensor, name: str) -> None:
    log.append((setattr, tensor, name, getattr(tensor, name)))


def _log_write(log: UndoLog, tensor: torch.Tensor, write: Callable[..., Any], *args: Any) -> None:
    if _overlaps_itself(tensor):
        raise RuntimeError("a write to an expanded tensor cannot be taken back")  # So the call starts afresh.
    if tensor.requires_grad and torch.is_grad_enabled() and torch_private.base_of(tensor).grad_fn:
        log.append((_restore_with_history, tensor, write, args))
    else:
        version = torch_private.version_of(tensor)
        log.append((_restore, tensor, tensor.detach(), write, args, tensor.requires_grad, version))


def _restore_with_history(tensor: torch.Tensor, write: Callable[..., Any], args: tuple[Any, ...]) -> None:
    with torch.enable_grad():
        write(tensor, *args)


def _restore(
    tensor: torch.Tensor, elements: torch.Tensor, write: Any, args: tuple[Any, ...], required_grad: bool, version: int
) -> None:
    """`elements` are those that `tensor` had, which an `out=` may have resized since."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        write(elements, *args)
    torch_private.set_version(tensor, version)
    if tensor.requires_grad and not required_grad:
        torch_private.base_of(tensor).detach_()


def _restore_layout(tensor: torch.Tensor, before: torch.Tensor, required_grad: bool, version: int) -> None:
    tensor.data = before
    torch_private.set_version(tensor, version)
    if tensor.is_leaf:
        tensor.requires_grad_(required_grad)


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    strides = tensor.stride()
    return 0 in strides and any(size > 1 and not step for size, step in zip(tensor.shape, strides, strict=True))


def can_take_back(call: Call, tensor: torch.Tensor) -> bool:
    """Whether the write that `call` is about to make can be undone without trace. Autograd's record of one cannot."""
    name = operators.name_of(call)
    if call.target is setattr and call.args[1] == "data":  # Else an old gradient could not be put back.
        old, new = (getattr(each, "tensor", None) for each in call.args[::2])
        return bool(old and new and (old.dtype, old.shape, old.device) == (new.dtype, new.shape, new.device))
    if "out" in call.kwargs and any(value.tensor and 0 in value.tensor.shape for value in call.writes):
        return False  # It may grow over the rest of its base.
    if call.target is setattr or name == "requires_grad_":
        return True
    if name == "detach_":
        return tensor.grad_fn is None
    if tensor.layout is not torch.strided or _overlaps_itself(tensor) or "resize" in name or name == "set_":
        return False
    takes_history = operators.is_in_place(name) and any(v.tensor and v.tensor.requires_grad for v in call.inputs())
    if torch.is_grad_enabled() and (tensor.requires_grad or takes_history):
        return False
    # These write a few elements that only their index tells, and a copy of the whole would cost far more.
    return name in _BY_SLICES or not any(word in name for word in ("index", "scatter", "put", "embedding"))


def savers(call: Call, written: Value) -> list[tuple[Any, ...]]:
    """What to call before `call` so that its write can be taken back: each a function, and arguments after the log."""
    name = operators.name_of(call)
    if call.target is setattr:
        return [(save, written) if call.args[1] in ("real", "imag") else (save_attribute, written, call.args[1])]
    if "out" in call.kwargs or name == "addbmm_":  # These resize what they write to.
        return [(save_layout, written), (save, written)]
    if name in operators.RESHAPING:
        return [(save_layout, written)]
    if name == "__setitem__":
        return [(save_items, written, call.args[1])]
    if name in _BY_SLICES and len(call.args) > 2:
        return [(save_slices, *call.args[:3])]
    return [(save, written)]


def _before_commit(trace: Trace) -> list[Step]:
    commit = next(
        (at for at, step in enumerate(trace.steps) if type(step) is Call and step.target is runtime.commit), 0
    )
    return trace.steps[:commit]


def needs_undo(trace: Trace) -> bool:
    writes = [written for call in calls_in(_before_commit(trace)) for written in call.writes]
    return bool(writes and outside_memory(trace).intersection(writes))


def add_undo(trace: Trace) -> Trace:
    """Log what each lasting write before the commit point destroys. The log is the new trace's last input."""
    log = Value("undo")
    early, lasting = _before_commit(trace), outside_memory(trace)
    steps: list[Step] = []
    for step in early:
        if type(step) is Call:
            for written in dict.fromkeys(step.writes):
                if written in lasting:
                    for saver, *args in savers(step, written):
                        steps.append(Call(saver, (log, *args), site=step.site, contexts=step.contexts))
        steps.append(step)
    steps += trace.steps[len(early) :]
    return dataclasses.replace(trace.rewritten("add_undo", steps), inputs=[*trace.inputs, log])


def outside_memory(trace: Trace) -> set[Value]:
    """The values that may share memory with a tensor which existed before the call."""
    outside = {*trace.inputs, *trace.state}
    for call in calls_in(trace.steps):
        if call.eager or not outside.isdisjoint(operators.may_alias(call)):
            outside.update(call.outputs())
        if call.writes and (call.eager or (operators.may_reshape(call) and not outside.isdisjoint(call.inputs()))):
            outside.update(call.writes)  # As after `own.data = argument`.
    return outside

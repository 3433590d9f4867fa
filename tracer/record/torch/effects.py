"""Which torch calls must happen exactly once, and which of those can be taken back."""

from __future__ import annotations

from typing import Any

import torch

from tracer import python_versions, torch_private
from tracer.record.recorder import Recorder
from tracer.record.refusal import Unsupported
from tracer.record.torch import settings
from tracer.record.torch.tensors import PLAIN_TENSORS
from tracer.trace import operators, undo, unstated
from tracer.trace.ir import Call, Value

_REACHING_OUT = unstated.OUTSIDE_EFFECTS | unstated.names("PythonOp _backward backward grad set_grad_enabled")
_HIDDEN_CALLS = ("prim::Call", "prim::fork")  # A graph does not show what they run.


def is_effect(recorder: Recorder, call: Call, made: list[Value]) -> bool:
    # Hooks on saved tensors are the user's Python, as in a checkpoint.
    is_hooked = recorder.tape.entry_settings["saved_tensor_hooks"]
    is_hooked = is_hooked and any(value.tensor and value.tensor.requires_grad for value in made)
    if recorder.context_variables and (is_hooked or (call.eager and recorder.tape.unseen_python)):
        raise Unsupported("it sets a context variable around a call that runs Python of its own")
    if call.caller:  # It warned. Under the usual filters, only the first time shows.
        recorder.heap.watch(_repeats_warnings, (), _repeats_warnings())
    is_unknown = call.eager and not (is_declared(call.target) and torch_private.is_composed(call.target))
    is_seen = is_hooked or (call.caller is not None and _repeats_warnings())
    return is_seen or is_unknown or any(map(recorder.tensors.is_outside, call.writes)) or operators.draws_random(call)


def _repeats_warnings() -> bool:
    """Whether the filters show a warning of torch's each time that it is given."""
    filters = python_versions.warning_filters()
    general = (
        action for action, text, cls, module, _ in filters if issubclass(UserWarning, cls) and not (text or module)
    )
    return next(general, "") in ("always", "all")


def is_undoable(recorder: Recorder, call: Call, tensors: dict[Value, Any]) -> bool:
    """Only a write to an argument is, since another thread could see one to the state."""
    tape, known = recorder.tape, recorder.tensors
    if call.eager or operators.draws_random(call) or settings.counts_saved_tensors(tape.entry_settings):
        return False
    roots = [known.outside[root] for value in call.writes for root in known.memory(value) if root in known.outside]
    if any(type(tensors[value]) not in PLAIN_TENSORS for value in call.writes):  # Undo would run a subclass's code.
        return False
    if call.target is setattr and any(root.is_edited for root in roots):
        return False  # It must follow an edit such as `grad = None`, which waits for the commit point.
    are_arguments = all(root.source is not None and root.source.is_argument for root in roots)
    return are_arguments and all(undo.can_take_back(call, tensors[value]) for value in call.writes)


def is_weight(recorder: Recorder, value: Value, tensor: torch.Tensor) -> bool:
    """Whether `tensor` has the memory of one whose casts autocast keeps."""
    known = recorder.tensors
    roots = [known.outside[root].thing for root in known.memory(value) if root in known.outside]
    with torch_private.NoTorchFunction():
        tensors = (root for root in (torch_private.base_of(tensor), *roots) if isinstance(root, torch.Tensor))
        return any(root.is_leaf and root.requires_grad for root in tensors)


def is_declared(target: Any) -> bool:
    """Whether `target` is a custom operator whose kernels compute with their arguments and do nothing else."""
    is_custom = isinstance(target, torch_private.OPERATOR_TYPES) and not operators.is_operator(target)
    return is_custom and not torch_private.may_run_any_python(target)


def script_may_write(function: Any) -> bool:
    """Whether a TorchScript function may write to its arguments. No schema says so of a norm's running statistics."""
    nodes = torch_private.script_nodes(function)
    return any("!" in schema or "running_mean" in schema or kind.startswith(_HIDDEN_CALLS) for kind, schema in nodes)


def script_reaches_out(function: Any) -> bool:
    """Whether a TorchScript function may change, or give a view of, more than its arguments."""
    if torch_private.script_holds_tensors(function):
        return True
    kinds = (kind.split("::") for kind, _ in torch_private.script_nodes(function))
    return any(home not in ("aten", "prim") or name in _REACHING_OUT for home, name in kinds)

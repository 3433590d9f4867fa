"""Gives a recorded call in half precision the bits that its hits will have.

There one bit can change which token scores highest, so a prompt would get one answer at first and another later.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tracer.record import comes_from_outside
from tracer.trace import Trace, operators, runtime
from tracer.trace.interpreter import Interpreter
from tracer.trace.ir import Value, Varies, calls_in

_HALVES = (torch.bfloat16, torch.float16)


def is_worth_redoing(trace: Trace) -> bool:
    """Whether it computes in half precision on the CPU, and can run a second time with nothing to show for it."""
    infos = [value.tensor for step in trace.steps for value in step.outputs() if value.tensor]
    if not any(info.dtype in _HALVES and info.device.type == "cpu" for info in infos):
        return False
    has_effects = any(call.eager or call.caller or call.target is runtime.commit for call in calls_in(trace.steps))
    has_history = any(value.tensor and value.tensor.requires_grad for value in trace.outputs())
    return not (has_effects or has_history or _hands_out_elements(trace))


def _hands_out_elements(trace: Trace) -> bool:
    """Whether the program keeps a number or text that follows from a tensor's elements. That cannot be overwritten."""
    read: set[Value] = set()
    for call in calls_in(trace.steps):
        tensors = [value.tensor for value in call.inputs() if value.tensor]
        sees_elements = operators.name_of(call) not in operators.SIZE_READS
        if not read.isdisjoint(call.inputs()) or any(sees_elements or t.varies is Varies.WITH_VALUES for t in tensors):
            read.update(value for value in call.outputs() if not value.tensor)
    return not read.isdisjoint(trace.outputs())


def redo(recorded: Trace, optimised: Trace, operands: Sequence[Any], results: Mapping[Value, torch.Tensor]) -> None:
    """Overwrite the `results` of the recorded call with those of `optimised`."""
    if not any(map(operators.is_kernel, calls_in(optimised.steps))):
        return
    interpreter = Interpreter({**optimised.state, **dict(zip(optimised.inputs, operands, strict=True))})
    try:
        interpreter.run(optimised.steps, keep=optimised.outputs())
    except Exception as error:  # With these bits a check may fail. A fault of the backend's is told on the first hit.
        if comes_from_outside(error) and not isinstance(error, runtime.Miss):
            raise
        return
    outputs = zip(recorded.outputs(), optimised.outputs(), strict=True)
    pairs = [(results[old], interpreter.variables[new]) for old, new in outputs if old in results]
    if all(old.layout is torch.strided and old.shape == new.shape for old, new in pairs):  # A mask may pick more.
        for old, new in pairs:
            _overwrite(old, new)


def _overwrite(tensor: torch.Tensor, source: torch.Tensor) -> None:
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())  # Of an expanded tensor.
    with torch.inference_mode(tensor.is_inference()):
        tensor.data[once].copy_(source[once])  # Its version stays as it is.

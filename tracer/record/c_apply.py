"""`autograd.Function.apply` where torch has it in C, so that no frame shows its arguments or its result.

Both are read off `forward`. If `apply` returns any other tensor, the tape does not know it and the call runs eagerly.
"""

from __future__ import annotations

import inspect
import types
from typing import Any

import torch

from tracer.record.refusal import Refusal


def is_apply(function: Any) -> bool:
    owner = function.__self__
    return function.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function)


class CApply:
    def __init__(self, apply: Any, caller: types.FrameType) -> None:
        self.apply, self.caller, self.hint = apply, caller, f"{apply.__self__.__name__}.apply"
        self.returned: list[Any] = []  # What `forward` returned, once it has.
        self._forward = getattr(apply.__self__.forward, "__code__", None)
        self._views: list[tuple[torch.Tensor, torch.Tensor]] = []

    def is_forward(self, frame: types.FrameType) -> bool:
        return frame.f_code is self._forward and frame.f_back is self.caller

    def arguments(self, frame: types.FrameType) -> tuple[Any, ...]:
        names, rest, keywords, values = inspect.getargvalues(frame)
        if frame.f_code.co_kwonlyargcount or (keywords and values[keywords]):
            raise Refusal(f"{self.hint} takes keyword arguments", "Pass them by position.")
        args = (*(values[name] for name in names), *(values[rest] if rest else ()))
        if args and isinstance(args[0], torch.autograd.function.FunctionCtx):
            return args[1 : 1 + len(args[0].needs_input_grad)]  # type: ignore[attr-defined]
        return args

    def note_torch_call(self, function: Any, args: tuple[Any, ...], result: Any) -> None:
        """An input that `forward` hands back reaches the caller as a view."""
        if self.returned and function is torch.Tensor.view_as:
            self._views.append((args[0], result))

    def result(self) -> Any:
        if not self.returned:
            raise Refusal(f"{self.hint} has a forward that is no Python function")
        (returned,) = self.returned
        return tuple(map(self._as_handed_on, returned)) if isinstance(returned, tuple) else self._as_handed_on(returned)

    def _as_handed_on(self, output: Any) -> Any:
        if self._views and self._views[0][0] is output:
            return self._views.pop(0)[1]
        return output

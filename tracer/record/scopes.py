"""The calls that a recording is inside: modules, which name its steps, and those that stay eager."""

from __future__ import annotations

import inspect
import types
from typing import Any

import torch

from tracer import torch_private
from tracer.record import bytecode
from tracer.record.bytecode import Chain
from tracer.record.c_apply import CApply, is_apply
from tracer.record.eager_calls import EagerCall
from tracer.record.frames import evaluate, is_library_file
from tracer.record.history import ModuleCall
from tracer.record.operations import Operations
from tracer.record.paths import ROOT_MODULE
from tracer.record.refusal import Refusal
from tracer.record.tape import ModuleFrame
from tracer.trace.ir import Call

_FUNCTION_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)  # None where it is written in C.
_WATCHED = {id(code) for code in (torch_private.MODULE_CALL, _FUNCTION_APPLY, torch_private.CHECKPOINT_CALL)}


def is_scope(code: types.CodeType) -> bool:
    return id(code) in _WATCHED or _asks_for_modes(code)


class Scopes:
    def __init__(self, operations: Operations) -> None:
        self.operations, self.tape = operations, operations.tape
        self.eager_call: EagerCall | None = None
        self.c_apply: CApply | None = None
        self._eager_by_choice: type | None = None  # The class of the module that is the current eager call.
        self._hidden_from: types.FrameType | None = None
        self._hidden_mode: Any = None

    def close(self) -> None:
        self.eager_call = self.c_apply = self._hidden_from = self._hidden_mode = None
        del self.tape.modules[1:]

    def note_refusal(self) -> None:
        if self._eager_by_choice:
            self.tape.history.keep_inline(self._eager_by_choice)

    def enter(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if code is torch_private.MODULE_CALL:
            self._enter_module(frame)
        elif code is _FUNCTION_APPLY:
            cls = frame.f_locals["cls"]
            self._enter_eager_call(frame, cls.apply, f"{cls.__name__}.apply")
        elif code is torch_private.CHECKPOINT_CALL:
            if checkpoint := torch_private.checkpoint_called(frame):
                self._enter_eager_call(frame, checkpoint, "checkpoint")
        elif _asks_for_modes(code):
            self._hide_mode(frame)

    def enter_c_call(self, frame: types.FrameType, function: Any) -> bool:
        """Whether `function` is the `apply` of a custom function."""
        if _FUNCTION_APPLY or not is_apply(function):
            return False
        if not self.eager_call:
            self.tape.contexts()  # Read now, before it turns gradients off.
            self.c_apply = CApply(function, frame)
        return True

    def refuse_write_to_state(self, frame: types.FrameType, chain: Chain) -> None:
        """An eager call may take another path on a replay, where no such write would be noticed."""
        seen = self.tape.snapshot.seen.get(id(evaluate(frame, chain)))
        if chain.kind == "assigned" or (seen and seen.kind.base and not seen.is_argument):
            assert self.eager_call
            changed = seen.path if seen else chain.root
            raise Refusal(f"{changed} may be changed in {self.eager_call.hint}, which has to stay an eager call")

    def _enter_module(self, frame: types.FrameType) -> None:
        module, tape = frame.f_locals["self"], self.tape
        seen, cls, outer = self.tape.snapshot.seen.get(id(module)), type(module), tape.modules[-1]
        path = seen.path.dotted() if seen else cls.__name__
        is_root = seen is not None and seen.parent is None
        if cls in tape.history.eager_modules and not is_root:
            self._eager_by_choice = cls
            if cls.__call__ is torch.nn.Module.__call__:
                return self._enter_eager_call(frame, module, path, module=module)
            return self._enter_eager_call(frame, torch.nn.Module.__call__, path, module, module=module)
        if is_root and path == ROOT_MODULE:
            path = ""
        if cls.__module__.startswith("torch.nn.") and outer.call:
            tape.modules.append(ModuleFrame(frame, path, outer.scope, outer.call, len(tape.steps)))
        else:
            tape.modules.append(ModuleFrame(frame, path, path, None if is_root else ModuleCall(cls), len(tape.steps)))

    def leave_module(self, returned: Any) -> None:
        tape = self.tape
        module = tape.modules.pop()
        if module.call and module.call is not tape.modules[-1].call:
            tape.module_sizes.append((module.call, len(tape.steps) - module.first_step))
        value = tape.known(returned) if issubclass(type(returned), torch.Tensor) else None
        last = next((step for step in reversed(tape.steps[-3:]) if type(step) is Call and step.result is value), None)
        if value and last and module.path and last.site.module == module.path:
            *outer, name = module.path.split(".")
            value.hint = f"{outer[-1]}_{name}" if outer and name.isdigit() else name

    def _enter_eager_call(
        self, frame: types.FrameType, callee: Any, hint: str, *first: Any, module: Any = None
    ) -> None:
        names = frame.f_locals
        with torch_private.NoTorchFunction():
            inputs = (*first, *names["args"]), names["kwargs"]
            self.eager_call = EagerCall(self.operations, frame, callee, hint, *inputs, module=module)

    def _hide_mode(self, frame: types.FrameType) -> None:
        """This `forward` takes a slower path, with other results, under any mode. It stays one eager call."""
        arguments = inspect.getargvalues(frame)
        module, *args = (arguments.locals[name] for name in arguments.args)
        if not module.training:
            callee = frame.f_globals[frame.f_code.co_qualname.partition(".")[0]].forward
            with torch_private.NoTorchFunction():
                hint = f"{type(module).__name__}.forward"
                self.eager_call = EagerCall(self.operations, frame, callee, hint, (module, *args), {}, module=module)
            self._hidden_from = frame
            self._hidden_mode = torch_private.pop_mode()

    def leave_eager_call(self, frame: types.FrameType, returned: Any) -> None:
        if frame is self._hidden_from:
            torch_private.push_mode(self._hidden_mode)
            self._hidden_from = self._hidden_mode = None
        if self.c_apply:
            self.c_apply.returned.append(returned)
        else:
            self._finish_eager_call(returned, has_raised=not bytecode.is_returning(frame))

    def enter_forward(self, apply: CApply, frame: types.FrameType) -> None:
        with torch_private.NoTorchFunction():
            self.eager_call = EagerCall(self.operations, frame, apply.apply, apply.hint, apply.arguments(frame), {})

    def leave_c_apply(self, apply: CApply, *, has_raised: bool) -> None:
        self.c_apply = None
        self._finish_eager_call(apply.result(), has_raised=has_raised)

    def _finish_eager_call(self, returned: Any, *, has_raised: bool) -> None:
        call, self.eager_call = self.eager_call, None
        assert call
        if has_raised:
            raise Refusal(f"{call.hint} raises an exception")
        with torch_private.NoTorchFunction():
            call.finish(returned)
        self._eager_by_choice = None


def _asks_for_modes(code: types.CodeType) -> bool:
    return "has_torch_function" in code.co_names and code.co_name == "forward" and is_library_file(code.co_filename)

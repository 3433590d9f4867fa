"""Watches one run: a torch function mode for its torch calls, and a profile hook for all else that it does."""

from __future__ import annotations

import importlib
import logging
import sys
import threading
import types
from typing import Any

from torch.autograd.profiler import record_function
from torch.overrides import TorchFunctionMode, handle_torch_function

from tracer import torch_private
from tracer.record import c_calls, kinds, warning_filters
from tracer.record.c_calls import Effect
from tracer.record.frames import is_library
from tracer.record.hook import PAUSED
from tracer.record.operations import Operations, as_attribute_access
from tracer.record.reads import Code, Reads
from tracer.record.refusal import Refusal, RehearsalStopped
from tracer.record.scopes import Scopes, is_scope
from tracer.record.symbols import UNSAID, plain
from tracer.record.tape import Tape
from tracer.trace import operators

# What libraries do on a first call only. It is let through unwatched, and the next call is recorded afresh.
_SET_UP = {
    id(importlib._bootstrap._find_and_load.__code__): "it imports a module",  # type: ignore[attr-defined]
    id(logging.Logger._log.__code__): "it writes to a log",
    id(warning_filters.SHOW_WARNING): "it shows a warning",
}
_PROFILE_MARKS = {id(getattr(record_function, name).__code__) for name in ("__init__", "__enter__", "__exit__")}
_NO_REPLAY = {
    id(threading.Thread.start.__code__): "it starts a thread",
    id(TorchFunctionMode.__enter__.__code__): "it enters a torch function mode",
    id(torch_private.DeviceContext.__enter__.__code__): "it sets the default device",
}
logger = logging.getLogger("tracer")


class Observer(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, self.snapshot = tape, tape.snapshot
        self.operations = Operations(tape)
        self.reads, self.scopes = Reads(tape), Scopes(self.operations)
        self.refusal: Refusal | None = None
        self.set_up: Refusal | None = None
        self._codes: dict[int, Code] = {}
        self._unseen_call: Any = None  # One of torch's C functions that has not reached the mode yet.
        self._last_torch_call = ""
        self._unwatched: types.FrameType | None = None
        self._hook: Any = self._on_event
        self._profiler = sys.getprofile()

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.tape.outer_frame = sys._getframe()
        try:
            torch_private.push_mode(self)
            sys.setprofile(self._hook)
            return function(*args, **kwargs)
        finally:
            try:
                if self._hook and sys.getprofile() is not self._hook and not self.refusal:
                    self.refusal = Refusal("the profile hook was removed while it ran")
                self._stop()
            except BaseException:  # An interrupt must not leave anything installed.
                self._stop()
                raise

    def _stop(self) -> None:
        self._stop_watching()
        modes = torch_private.modes()
        if any(mode is self for mode in modes):
            for _ in modes:
                torch_private.pop_mode()
            for mode in modes:
                if mode is not self:
                    torch_private.push_mode(mode)

    def _stop_watching(self) -> None:
        if self._hook:
            sys.setprofile(None)
            if callable(self._profiler):
                sys.setprofile(self._profiler)
            elif self._profiler is not None:
                self._profiler.enable()
            self._hook = None
        self.tape.is_listening, self.tape.outer_frame = False, None
        self.scopes.close()
        self.reads.open_frames.clear()

    def _give_up(self, error: Exception) -> None:
        """The call goes on eagerly from here, unless it is a rehearsal."""
        if not isinstance(error, Refusal):
            logger.debug("the recorder failed", exc_info=error)
            error = Refusal(f"the recorder failed with {error!r}", "This is a bug in tracer; please report it.")
        self.scopes.note_refusal()
        error.site = error.site or self.tape.site()
        self.refusal = error.with_traceback(None)
        self.refusal.__context__ = None
        if self.tape.is_rehearsal:
            self._stop_watching()  # The mode stays, to stop it again should the exception be swallowed.
            raise RehearsalStopped
        self._stop()

    # What torch does.

    def __torch_function__(self, func: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if not self._hook or self._unwatched:
            if self.tape.is_rehearsal and not self._hook:
                raise RehearsalStopped
            return func(*args, **(kwargs or {}))
        sys.setprofile(PAUSED)
        try:
            return self._torch_call(func, args, kwargs or {})
        finally:
            if self._hook:
                sys.setprofile(self._hook)

    def _torch_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._unseen_call = None
        prepared = None
        try:
            if type(function) is not types.BuiltinFunctionType and not operators.home_of(function)[1]:
                function = self._unpatched(function)
            target, inputs = as_attribute_access(function, args)
            if function is torch_private.set_grad_enabled:
                self.tape.settings_changed = True
            elif self.scopes.eager_call:
                self.scopes.eager_call.watch(target, inputs, kwargs)
            else:
                prepared = self.operations.prepare(target, inputs, kwargs)
        except Exception as error:
            self._give_up(error)
        if self.tape.is_rehearsal:
            args, kwargs = plain(args), plain(kwargs)
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if prepared:
                name = operators.name_of(prepared[0]) or function
                self._give_up(Refusal(f"{name} raises {type(error).__name__}", "Test for that before the call."))
            raise
        if self.scopes.c_apply:
            self.scopes.c_apply.note_torch_call(function, args, result)
        try:
            return self.operations.finish(*prepared, result) if prepared else result
        except Exception as error:
            self._give_up(error)
            return result

    def _unpatched(self, function: Any) -> Any:
        """Torch hands a mode what a name is bound to now. If that is a patch, it is already running."""
        if type(function) is types.MethodWrapperType or torch_private.operator_name(function):
            return function
        frame = sys._getframe(3)
        if frame.f_code is not handle_torch_function.__code__:
            return getattr(torch_private.TensorBase, self._last_torch_call, function)
        code = frame.f_back.f_code if frame.f_back else None
        found = (seen.value for seen in self.snapshot.seen.values() if seen.kind is kinds.FUNCTION)
        return next((original for original in found if original.__code__ is code), function)

    # What Python does.

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        scopes = self.scopes
        try:
            if event == "call":
                code = self._codes.get(id(frame.f_code))
                if code is None or code.namespace is not frame.f_globals:
                    code = self._first_run(frame)
                if scopes.c_apply and scopes.c_apply.is_forward(frame):
                    scopes.enter_forward(scopes.c_apply, frame)
                if code.has_entry_work:
                    self._on_entry(frame, code)
            elif event == "return":
                if scopes.eager_call and frame is scopes.eager_call.frame:
                    scopes.leave_eager_call(frame, argument)
                elif frame is self.tape.modules[-1].frame:
                    scopes.leave_module(argument)
                if self.reads.open_frames and frame is self.reads.open_frames[-1][0]:
                    self.reads.leave()
            elif event == "c_call":
                code = self._codes.get(id(frame.f_code))
                if code and not code.is_own:
                    self._on_c_call(frame, code, argument)
            elif scopes.c_apply and frame is scopes.c_apply.caller:
                scopes.leave_c_apply(scopes.c_apply, has_raised=event == "c_exception")
            elif self._unseen_call is not None and argument == self._unseen_call:
                self._on_unseen_torch_call(frame)
        except Exception as error:
            self._give_up(error)

    def _first_run(self, frame: types.FrameType) -> Code:
        code = frame.f_code
        if id(code) in _NO_REPLAY:
            raise Refusal(_NO_REPLAY[id(code)])
        if id(code) in _SET_UP:
            self.set_up = Refusal(_SET_UP[id(code)], site=self.tape.site(frame.f_back))
            if self.tape.is_rehearsal:
                raise self.set_up
            return self._let_through(frame)
        if id(code) in _PROFILE_MARKS:
            if torch_private.is_profiling():
                raise Refusal("it marks a range for a running profiler", "Nothing is needed: it is replayed outside.")
            self.reads.settings[torch_private.is_profiling] = None
            return self._let_through(frame)
        if id(code) in self.snapshot.cached_code and self.tape.is_rehearsal:
            raise Refusal("it fills an lru_cache")
        known = self._codes[id(code)] = self.reads.add_code(frame)
        known.has_entry_work |= is_scope(code)
        return known

    def _on_entry(self, frame: types.FrameType, known: Code) -> None:
        self.reads.enter(frame, known)
        if self.scopes.eager_call:
            for chain in known.assigns:
                self.scopes.refuse_write_to_state(frame, chain)
        else:
            self.scopes.enter(frame)

    def _let_through(self, frame: types.FrameType) -> Code:
        self._unwatched, self._hook = frame, self._await_return
        sys.setprofile(self._hook)
        return Code(frame)

    def _await_return(self, frame: types.FrameType, event: str, _: Any) -> None:
        if frame is self._unwatched and event == "return":
            self._unwatched, self._hook = None, self._on_event
            sys.setprofile(self._hook)

    def _on_c_call(self, frame: types.FrameType, code: Code, function: Any) -> None:
        if self.scopes.enter_c_call(frame, function):
            return
        effect = c_calls.effect_of(function)
        if effect is Effect.NONE:
            if self.tape.left_out_text and type(function.__self__) is str and UNSAID in function.__self__:
                raise Refusal("it computes with text that holds a run-time number")
            return
        if effect is Effect.TORCH:
            self._unseen_call, self._last_torch_call = function, function.__name__
        elif effect is Effect.READS_IDENTITY:
            self.reads.compares_identity = True
            if function is id and not is_library(frame):  # Libraries only tell objects apart with it.
                raise Refusal("it calls id, whose result a replay would lose", "Compare with `is` instead.")
        elif effect is Effect.WARNS:
            self.reads.settings[warning_filters.warning_filters] = None
            if self.tape.is_rehearsal:
                warning_filters.save_what_was_shown(self.operations.undo_log, frame)
        elif not code.is_followed and (self.scopes.eager_call or effect is not Effect.UNKNOWN):
            return
        elif effect is Effect.PICKS_ATTRIBUTE:
            self.reads.pick_attribute(frame)
        elif effect is Effect.READS_ATTRIBUTES:
            self.reads.open_argument(frame, with_class=function is dir)
        elif effect is Effect.READS_OWNER:
            self.snapshot.open(function.__self__)
        elif effect is Effect.READS_CONTEXT:
            if self.scopes.eager_call:
                self.scopes.eager_call.variables_read.append(function.__self__)
        elif effect is Effect.READS_SETTING:
            self.reads.settings[function] = None
        else:
            raise c_calls.refusal_for(function)

    def _on_unseen_torch_call(self, frame: types.FrameType) -> None:
        function, self._unseen_call = self._unseen_call, None
        effect = c_calls.torch_effect(function, frame.f_code)
        if effect is Effect.CHANGES_SETTING:
            self.tape.settings_changed = True
        elif effect is Effect.NONE or self.scopes.eager_call:
            return
        elif effect is Effect.READS_SETTING:
            self.reads.read_setting(function)
        else:
            raise c_calls.refusal_for(function)

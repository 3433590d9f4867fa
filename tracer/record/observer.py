"""Watches one run: a torch function mode for its torch calls, and a profile hook for all else that it does."""

from __future__ import annotations

import importlib
import inspect
import logging
import os
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.overrides import TorchFunctionMode, handle_torch_function

from tracer import torch_private
from tracer.pytree.constants import is_constant
from tracer.record import bytecode, c_calls, kinds, warning_filters
from tracer.record.bytecode import Chain
from tracer.record.c_apply import CApply, is_apply
from tracer.record.c_calls import Effect
from tracer.record.eager_calls import EagerCall
from tracer.record.history import ModuleCall
from tracer.record.hook import PAUSED
from tracer.record.kinds import ABSENT
from tracer.record.operations import Operations, as_attribute_access
from tracer.record.paths import ROOT_MODULE
from tracer.record.refusal import Refusal, RehearsalStopped
from tracer.record.symbols import UNSAID, is_symbol, plain
from tracer.record.tape import OWN_FILES, ModuleFrame, Tape
from tracer.trace import operators
from tracer.trace.ir import Call

_FUNCTION_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)  # None where it is written in C.
_WATCHED = {id(code) for code in (torch_private.MODULE_CALL, _FUNCTION_APPLY, torch_private.CHECKPOINT_CALL)}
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
_TREE_FILES = tuple(OWN_FILES[0] + name for name in ("pytree", "pretty.py", os.path.join("frontend", "key.py")))
_HEAD_OF_LIBRARY = (torch_private.TORCH_FOLDER, types.__file__.removesuffix("types.py"), "<frozen ")
logger = logging.getLogger("tracer")


class _Code:
    """A code object that has run."""

    __slots__ = ("assigns", "code", "has_entry_work", "is_followed", "is_own", "namespace", "typed")

    def __init__(self, frame: types.FrameType) -> None:
        self.code, self.namespace = frame.f_code, frame.f_globals
        self.is_own = self.code.co_filename.startswith(OWN_FILES)
        self.is_followed = not self.is_own and not self.code.co_filename.startswith(torch_private.PLUMBING)
        self.has_entry_work = False
        self.typed: Sequence[Chain] = ()
        self.assigns: Sequence[Chain] = ()


class Observer(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, self.snapshot = tape, tape.snapshot
        self.operations = Operations(tape)
        self.refusal: Refusal | None = None
        self.set_up: Refusal | None = None
        self.settings_read: dict[Any, None] = {}
        self.compares_identity = False
        self.probes_attributes = False
        self.uses_trees = False
        self._codes: dict[int, _Code] = {}
        self._eager_call: EagerCall | None = None
        self._c_apply: CApply | None = None
        self._eager_by_choice: type | None = None  # The class of the module that is the current eager call.
        self._hidden_from: types.FrameType | None = None
        self._unseen_call: Any = None  # One of torch's C functions that has not reached the mode yet.
        self._last_torch_call = ""
        self._unwatched: types.FrameType | None = None
        self._opened_late: list[tuple[types.FrameType, list[Chain]]] = []
        self._typed_frames: list[tuple[types.FrameType, Sequence[Chain]]] = []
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
        self.tape.is_listening, self.tape.outer_frame, self._eager_call, self._c_apply = False, None, None, None
        del self.tape.modules[1:], self._opened_late[:], self._typed_frames[:]

    def _give_up(self, error: Exception) -> None:
        """The call goes on eagerly from here, unless it is a rehearsal."""
        if not isinstance(error, Refusal):
            logger.debug("the recorder failed", exc_info=error)
            error = Refusal(f"the recorder failed with {error!r}", "This is a bug in tracer; please report it.")
        if self._eager_by_choice:
            self.tape.history.keep_inline(self._eager_by_choice)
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
            elif self._eager_call:
                self._eager_call.watch(target, inputs, kwargs)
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
        if self._c_apply:
            self._c_apply.note_torch_call(function, args, result)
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
        try:
            if event == "call":
                code = self._codes.get(id(frame.f_code))
                if code is None or code.namespace is not frame.f_globals:
                    code = self._first_run(frame)
                if self._c_apply and self._c_apply.is_forward(frame):
                    self._enter_forward(self._c_apply, frame)
                if code.has_entry_work:
                    self._on_entry(frame, code)
            elif event == "return":
                if self._eager_call and frame is self._eager_call.frame:
                    self._leave_eager_call(frame, argument)
                elif frame is self.tape.modules[-1].frame:
                    self._leave_module(argument)
                if self._opened_late and frame is self._opened_late[-1][0]:
                    self._open_on_return(*self._opened_late.pop())
                if self._typed_frames and frame is self._typed_frames[-1][0]:
                    _pin_symbols(*self._typed_frames.pop())
            elif event == "c_call":
                code = self._codes.get(id(frame.f_code))
                if code and not code.is_own:
                    self._on_c_call(frame, code, argument)
            elif self._c_apply and frame is self._c_apply.caller:
                self._leave_c_apply(self._c_apply, has_raised=event == "c_exception")
            elif self._unseen_call is not None and argument == self._unseen_call:
                self._on_unseen_torch_call(frame)
        except Exception as error:
            self._give_up(error)

    def _first_run(self, frame: types.FrameType) -> _Code:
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
            self.settings_read[torch_private.is_profiling] = None
            return self._let_through(frame)
        if id(code) in self.snapshot.cached_code and self.tape.is_rehearsal:
            raise Refusal("it fills an lru_cache")
        known = self._codes[id(code)] = _Code(frame)
        known.has_entry_work = id(code) in _WATCHED
        if code.co_filename.startswith(_TREE_FILES):
            # The tree library reads whatever its registry says, and tells containers apart by identity.
            self.uses_trees = self.compares_identity = self.probes_attributes = True
            self.snapshot.open_all()
        if known.is_followed:
            facts = bytecode.facts_of(code)
            self.snapshot.add_code(code, facts, frame.f_globals)
            self.compares_identity |= facts.compares_identity
            if facts.uses_is:
                self.operations.files_that_use_is.add(code.co_filename)
            self.probes_attributes |= facts.catches_attribute_errors
            known.has_entry_work |= bool(facts.whole_dicts) or _asks_for_modes(code)
            if self.tape.is_rehearsal and facts.typed:
                if None in facts.typed and not _is_library_file(code.co_filename):
                    raise Refusal("it asks for the exact type of what may be a run-time number", "Use isinstance.")
                known.has_entry_work, known.typed = True, [chain for chain in facts.typed if chain]
            if facts.assigns and not _is_library(frame):
                known.has_entry_work, known.assigns = True, facts.assigns
        return known

    def _let_through(self, frame: types.FrameType) -> _Code:
        self._unwatched, self._hook = frame, self._await_return
        sys.setprofile(self._hook)
        return _Code(frame)

    def _await_return(self, frame: types.FrameType, event: str, _: Any) -> None:
        if frame is self._unwatched and event == "return":
            self._unwatched, self._hook = None, self._on_event
            sys.setprofile(self._hook)

    def _on_entry(self, frame: types.FrameType, known: _Code) -> None:
        code = known.code
        if known.is_followed:
            chains = bytecode.facts_of(code).whole_dicts
            late = [c for c in chains if c and c.kind == "once" and not self.tape.history.opens_old_objects]
            if late:
                self._opened_late.append((frame, late))
            for chain in chains:
                if chain not in late:
                    self._open(frame, chain, is_current=not chain or chain.kind not in ("once", "variable"))
        if known.typed:
            _pin_symbols(frame, known.typed)
            self._typed_frames.append((frame, known.typed))
        if self._eager_call:
            for chain in known.assigns:
                self._refuse_write_to_state(frame, chain)
            return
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

    def _refuse_write_to_state(self, frame: types.FrameType, chain: Chain) -> None:
        """An eager call may take another path on a replay, where no such write would be noticed."""
        seen = self.snapshot.seen.get(id(_evaluate(frame, chain)))
        if chain.kind == "assigned" or (seen and seen.kind.base and not seen.is_argument):
            assert self._eager_call
            changed = seen.path if seen else chain.root
            raise Refusal(f"{changed} may be changed in {self._eager_call.hint}, which has to stay an eager call")

    def _enter_module(self, frame: types.FrameType) -> None:
        module, tape = frame.f_locals["self"], self.tape
        seen, cls, outer = self.snapshot.seen.get(id(module)), type(module), tape.modules[-1]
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

    def _leave_module(self, returned: Any) -> None:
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
            self._eager_call = EagerCall(self.operations, frame, callee, hint, *inputs, module=module)

    def _hide_mode(self, frame: types.FrameType) -> None:
        """This `forward` takes a slower path, with other results, under any mode. It stays one eager call."""
        arguments = inspect.getargvalues(frame)
        module, *args = (arguments.locals[name] for name in arguments.args)
        if not module.training:
            callee = frame.f_globals[frame.f_code.co_qualname.partition(".")[0]].forward
            with torch_private.NoTorchFunction():
                hint = f"{type(module).__name__}.forward"
                self._eager_call = EagerCall(self.operations, frame, callee, hint, (module, *args), {}, module=module)
            self._hidden_from = frame
            torch_private.pop_mode()

    def _leave_eager_call(self, frame: types.FrameType, returned: Any) -> None:
        if frame is self._hidden_from:
            self._hidden_from = None
            torch_private.push_mode(self)
        if self._c_apply:
            self._c_apply.returned.append(returned)
        else:
            self._finish_eager_call(returned, has_raised=not bytecode.is_returning(frame))

    def _enter_forward(self, apply: CApply, frame: types.FrameType) -> None:
        with torch_private.NoTorchFunction():
            self._eager_call = EagerCall(self.operations, frame, apply.apply, apply.hint, apply.arguments(frame), {})

    def _leave_c_apply(self, apply: CApply, *, has_raised: bool) -> None:
        self._c_apply = None
        self._finish_eager_call(apply.result(), has_raised=has_raised)

    def _finish_eager_call(self, returned: Any, *, has_raised: bool) -> None:
        call, self._eager_call = self._eager_call, None
        assert call
        if has_raised:
            raise Refusal(f"{call.hint} raises an exception")
        with torch_private.NoTorchFunction():
            call.finish(returned)
        self._eager_by_choice = None

    def _on_c_call(self, frame: types.FrameType, code: _Code, function: Any) -> None:
        if _FUNCTION_APPLY is None and is_apply(function):
            if not self._eager_call:
                self.tape.contexts()  # Read now, before it turns gradients off.
                self._c_apply = CApply(function, frame)
            return
        effect = c_calls.effect_of(function)
        if effect is Effect.NONE:
            if self.tape.left_out_text and type(function.__self__) is str and UNSAID in function.__self__:
                raise Refusal("it computes with text that holds a run-time number")
            return
        if effect is Effect.TORCH:
            self._unseen_call, self._last_torch_call = function, function.__name__
        elif effect is Effect.READS_IDENTITY:
            self.compares_identity = True
            if function is id and not _is_library(frame):
                raise Refusal("it calls id, whose result a replay would lose", "Compare with `is` instead.")
        elif effect is Effect.WARNS:
            self.settings_read[warning_filters.warning_filters] = None
            if self.tape.is_rehearsal:
                warning_filters.save_what_was_shown(self.operations.undo_log, frame)
        elif not code.is_followed and (self._eager_call or effect is not Effect.UNKNOWN):
            return
        elif effect is Effect.PICKS_ATTRIBUTE:
            self._pick_attribute(frame)
        elif effect is Effect.READS_ATTRIBUTES:
            chain = next(iter(bytecode.call_arguments(frame.f_code, frame.f_lasti)), None)
            self._open(frame, chain, with_class=function is dir)
        elif effect is Effect.READS_OWNER:
            self.snapshot.open(function.__self__)
        elif effect is Effect.READS_CONTEXT:
            if self._eager_call:
                self._eager_call.variables_read.append(function.__self__)
        elif effect is Effect.READS_SETTING:
            self.settings_read[function] = None
        else:
            raise c_calls.refusal_for(function)

    def _on_unseen_torch_call(self, frame: types.FrameType) -> None:
        function, self._unseen_call = self._unseen_call, None
        effect = c_calls.torch_effect(function, frame.f_code)
        if effect is Effect.CHANGES_SETTING:
            self.tape.settings_changed = True
        elif effect is Effect.NONE or self._eager_call:
            return
        elif effect is Effect.READS_SETTING:
            self._read_setting(function)
        else:
            raise c_calls.refusal_for(function)

    def _read_setting(self, getter: Any) -> None:
        try:
            can_be_asked_again = is_constant(getter())
        except (TypeError, RuntimeError) as error:
            # On a machine without the device that torch was built for, asking about it fails every time.
            if isinstance(error, RuntimeError) and not torch.accelerator.is_available():
                return
            can_be_asked_again = False
        if not can_be_asked_again:
            raise c_calls.refusal_for(getter)
        self.settings_read[getter] = None

    def _pick_attribute(self, frame: types.FrameType) -> None:
        self.probes_attributes = True
        owner, chain, *_ = bytecode.call_arguments(frame.f_code, frame.f_lasti) or (None, None)
        name = _evaluate(frame, chain)
        if type(name) is str:
            self.snapshot.add_names((name,))
            self.snapshot.settle()
        else:
            self._open(frame, owner, with_class=True)

    def _open(
        self, frame: types.FrameType, chain: Chain | None, *, is_current: bool = True, with_class: bool = False
    ) -> None:
        self.probes_attributes = True
        owner = _evaluate(frame, chain) if is_current else ABSENT
        if owner is ABSENT:
            self.snapshot.open_all()
        else:
            self.snapshot.open(owner, with_class=with_class)

    def _open_on_return(self, frame: types.FrameType, chains: list[Chain]) -> None:
        """Mostly these are objects that the call made, as in `copy`. For any other it is too late now."""
        self.probes_attributes = True
        for chain in chains:
            owner = _evaluate(frame, chain)
            if id(owner) in self.snapshot.seen or (owner is ABSENT and chain.attributes):
                self.tape.history.opens_old_objects = True
                self.set_up = Refusal("it uses the __dict__ of an object that it picks as it runs")

    def refuse_unknown_closures(self) -> None:
        """A function that ran with a closure which the walk never found could have read anything."""
        ran = self.snapshot.ran
        made_here = {id(constant) for code in ran.values() for constant in code.co_consts}
        for key, code in ran.items():
            is_known = key in made_here or key in self.snapshot.code_with_function
            if {*code.co_freevars} - {"__class__"} and not is_known and not _is_library_file(code.co_filename):
                raise Refusal(f"it calls {code.co_qualname}, whose closure no argument or state leads to")


def _asks_for_modes(code: types.CodeType) -> bool:
    return "has_torch_function" in code.co_names and code.co_name == "forward" and _is_library_file(code.co_filename)


def _is_library_file(file: str) -> bool:
    return file.startswith(_HEAD_OF_LIBRARY) and ("site-packages" not in file or file.startswith(_HEAD_OF_LIBRARY[0]))


def _is_library(frame: types.FrameType) -> bool:
    """Libraries use `id` to tell objects apart, which the guards on identity cover."""
    return _is_library_file(frame.f_code.co_filename) or "site-packages" in frame.f_code.co_filename


def _pin_symbols(frame: types.FrameType, chains: Sequence[Chain]) -> None:
    """`type(n)` gives a symbol away without a look, so the path that follows holds for this number alone."""
    for chain in chains:
        if is_symbol(found := _evaluate(frame, chain)):
            found.pin()


def _evaluate(frame: types.FrameType, chain: Chain | None) -> Any:
    """The value of a chain, if it can be had without running any code; else ABSENT."""
    if chain is None or chain.kind == "constant":
        return chain.root if chain else ABSENT
    found = (frame.f_globals if chain.kind == "global" else frame.f_locals).get(chain.root, ABSENT)
    for name in chain.attributes:
        kind = kinds.kind_of(type(found))
        attributes = kind.attributes(found) if kind and kind.attributes else {}
        found = attributes[name] if name in attributes else attributes.get("_modules", {}).get(name, ABSENT)
    return found

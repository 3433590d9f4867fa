"""The trace as it grows: its steps, and which value each live tensor is."""

from __future__ import annotations

import contextlib
import logging
import os
import random
import sys
import threading
import types
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tracer import torch_private
from tracer.record import bytecode, settings
from tracer.record.history import History, Look, ModuleCall
from tracer.record.hook import unobserved
from tracer.record.refusal import Refusal
from tracer.record.seen import Seen
from tracer.record.size_names import SizeNames
from tracer.record.snapshot import Snapshot
from tracer.record.symbols import make_symbol
from tracer.trace import runtime
from tracer.trace.ir import Call, Check, Context, Site, Step, TensorInfo, Value, Varies
from tracer.trace.source import FILE_PREFIX

MOST_STEPS = 200_000
OWN_FILES = (os.path.dirname(torch_private.__file__) + os.sep, FILE_PREFIX)
_STANDARD_FILES = tuple(module.__file__ or "" for module in (contextlib, logging, random, threading, warnings))
_LIBRARY_FILES = (torch_private.TORCH_FOLDER, *OWN_FILES, *_STANDARD_FILES, "<frozen ")


class ModuleFrame(NamedTuple):
    frame: types.FrameType | None
    path: str
    scope: str
    call: ModuleCall | None
    first_step: int


class Tape:
    def __init__(self, snapshot: Snapshot, history: History, *, is_rehearsal: bool) -> None:
        self.snapshot, self.history, self.is_rehearsal = snapshot, history, is_rehearsal
        self.steps: list[Step] = []
        self.is_listening = True  # False inside an eager call, and once the recording is over.
        self.outside: dict[Seen, Value] = {}  # The objects from before the call that the trace refers to.
        self.outside_memory: set[int] = set()
        self.final_write: tuple[int, Refusal] | None = None  # The first that cannot be taken back, with its place.
        self.constants: dict[Value, Any] = {}
        self.varying_dims: dict[Value, list[int]] = {}
        self.modules = [ModuleFrame(None, "", "", None, 0)]
        self.module_sizes: list[tuple[ModuleCall, int]] = []  # How many steps each call of a module made.
        self.entry_settings = settings.read_settings()
        self.settings_changed = self.left_out_text = False
        self.files_that_use_is: set[str] = set()
        self.size_names = SizeNames()
        self.outer_frame: types.FrameType | None = None
        self._contexts: tuple[Context, ...] = ()
        self._tensors: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}
        self._computed: dict[Any, Any] = {}
        self._occurrences: Counter[tuple[str, int]] = Counter()
        self._decisions = 0

    def site(self, frame: types.FrameType | None = None) -> Site:
        """The innermost line of the user's own code; if there is none, of a module of torch's."""
        frame = frame or sys._getframe(1)
        fallback = None
        while frame is not None and frame is not self.outer_frame:
            file = frame.f_code.co_filename
            if not file.startswith(_LIBRARY_FILES):
                break
            if fallback is None and frame.f_code.co_name == "forward":
                fallback = frame
            frame = frame.f_back
        else:
            frame = fallback
        module = self.modules[-1]
        if frame is None:
            return Site(module.path, module.scope)
        return Site(module.path, module.scope, frame.f_code.co_filename, frame.f_lineno or 0)

    def contexts(self) -> tuple[Context, ...]:
        if self.settings_changed:
            self.settings_changed = False
            self._contexts = settings.contexts_between(self.entry_settings, settings.read_settings())
        return self._contexts

    def has_gradients(self) -> bool:
        """Whether grad mode is on for the next step. Inside a custom function, torch would say no."""
        entered = [context.target for context in self.contexts()]
        return torch.enable_grad in entered or (self.entry_settings["grad"] and torch.no_grad not in entered)

    def add(self, call: Call) -> Call:
        call.site, call.contexts = self.site(), self.contexts()
        self.steps.append(call)
        if len(self.steps) > MOST_STEPS and self.is_listening:
            raise Refusal(f"it makes more than {MOST_STEPS:,} calls", "Jit the body of its loop instead.")
        return call

    def read(self, target: Any, *args: Any, hint: str = "found") -> Value:
        """Add a call whose result is no tensor."""
        value = Value(hint)
        self.add(Call(target, args, result=value))
        return value

    def check(self, value: Value, expected: Any, *, decides: bool = False) -> None:
        """`decides` marks a look at a tensor's values, whose answer can pick among traces."""
        site, decisions = self.site(), None
        place = site.file, site.line
        if decides:
            decisions = hash((self._decisions, place))
            self._decisions = hash((decisions, repr(expected)))
        look = Look(site, self.modules[-1].call, len(self.steps), self._occurrences[place], decisions)
        self._occurrences[place] += 1
        self.steps.append(Check(value, expected, site, self.contexts(), look))

    @unobserved
    def pin(self, value: Value) -> None:
        self.check(value, value.number)

    @unobserved
    def compute(self, function: Callable[..., Any], operands: tuple[Any, ...], number: float) -> Any:
        key = function, *((type(operand), operand) for operand in operands)
        if key not in self._computed or type(number) is float:
            value = self.read(function, *operands, hint="size" if type(number) is int else "number")
            value.number = number
            self._computed[key] = make_symbol(self, value)
        return self._computed[key]

    @unobserved
    def compare(self, function: Callable[..., Any], operands: tuple[Any, ...], answer: bool) -> None:
        is_trivial = operands[0] is operands[1] and type(operands[0].number) is int
        if not is_trivial and (function, *operands) not in self._computed:
            self._computed[function, *operands] = answer
            self.check(self.read(function, *operands), answer)

    @unobserved
    def leaves_out_text(self) -> bool:
        """Whether a number is being put in a sentence, as for an error or a log, and may be given as `UNSAID`.

        The real run has the real text. If that makes any difference, the rehearsal fails and the next pins the number.
        """
        frame: Any = sys._getframe()
        while frame.f_code.co_filename.startswith((*OWN_FILES, *torch_private.PLUMBING)):
            frame = frame.f_back
        if self.history.uses_messages or not bytecode.formats_a_sentence(frame.f_code, frame.f_lasti):
            return False
        self.left_out_text = True
        return True

    def note_final_write(self, tensor: torch.Tensor) -> None:
        """Call it before a write that could not be taken back. Nothing may stop a replay after one."""
        if memory_of(tensor) in self.outside_memory and not self.final_write:
            cause = "it writes in place to a tensor that has autograd history, is sparse or is expanded"
            if self.is_rehearsal:
                self.history.forbid_rehearsals()
                raise Refusal(cause)
            refusal = Refusal(f"{cause}, before a check", "Write to a clone of it.", self.site())
            self.final_write = len(self.steps), refusal

    def known(self, tensor: torch.Tensor) -> Value | None:
        """The value of a tensor that the trace has met."""
        entry = self._tensors.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def value_of(self, tensor: torch.Tensor) -> Value:
        value = self.known(tensor)
        if value is None:
            return self._first_use(tensor)
        assert value.tensor
        if value.tensor.requires_grad != tensor.requires_grad:  # Through a write to it, or to a view of it.
            return self.renew(tensor, value, value.tensor.varies)
        return value

    def renew(self, tensor: torch.Tensor, value: Value, varies: Varies) -> Value:
        """A new value for a tensor whose description changed in place."""
        renewed = self.bind(tensor, value.hint, varies)
        self.add(Call(runtime.literal, (value,), result=renewed))
        return renewed

    def bind(self, tensor: torch.Tensor, hint: str, varies: Varies) -> Value:
        # Held weakly, so that recording takes no more memory than eager does.
        value = Value(hint, _describe(tensor, varies))
        self._tensors[id(tensor)] = weakref.ref(tensor), value
        return value

    def refer_to(self, seen: Seen) -> Value:
        """The value for an object from before the call."""
        if seen not in self.outside:
            self.outside[seen] = Value(seen.path.dotted())
        return self.outside[seen]

    def constant(self, thing: Any, hint: str) -> Value:
        value = Value(hint)
        self.constants[value] = thing
        return value

    def _first_use(self, tensor: torch.Tensor) -> Value:
        seen = self.snapshot.seen.get(id(tensor))
        if seen is None:
            remedy = "Make it with torch.tensor rather than from_numpy, Variable or FloatTensor, or pass it in."
            raise Refusal("it uses a tensor that no recorded call made and no argument or state holds", remedy)
        value = self.refer_to(seen)
        value.tensor = _describe(tensor, Varies.NEVER)
        self.outside_memory.add(memory_of(tensor))
        if seen.is_shared and not seen.is_argument and (module := self.modules[-1]).frame and module.path:
            # A tied weight reads best under the name that its first user has for it.
            owned = module.frame.f_locals["self"].named_parameters(module.path, recurse=False)
            value.hint = next((name for name, weight in owned if weight is tensor), value.hint)
        self._tensors[id(tensor)] = weakref.ref(tensor), value
        if self.is_rehearsal and (dims := self.history.varying_dims(seen.path.key, value.tensor.shape)):
            self.varying_dims[value] = dims
            names = self.size_names.name_input(value.tensor, dims)
            value.tensor = value.tensor._replace(varies=Varies.WITH_SIZES, size_names=names)
        return value


def memory_of(tensor: torch.Tensor) -> int:
    """The same for tensors that share their storage."""
    return (tensor.layout is torch.strided and tensor.untyped_storage().data_ptr()) or id(tensor)


def _describe(tensor: torch.Tensor, varies: Varies) -> TensorInfo:
    cls = type(tensor)
    if cls is not torch.Tensor and cls is not torch.nn.Parameter and not torch_private.is_plain_tensor_type(cls):
        raise Refusal(f"it uses a {cls.__name__}, a tensor subclass that overrides operations", "Pass plain tensors.")
    if tensor.layout is not torch.strided or tensor.is_nested:
        if tensor.layout is not torch.sparse_coo:
            raise Refusal("it uses a nested or compressed tensor", "Pass dense or sparse COO tensors.")
        varies = Varies.WITH_VALUES
    return TensorInfo.of(tensor, varies)

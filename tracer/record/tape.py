"""The steps of a call in the order in which it took them, and the reason if it cannot be replayed."""

from __future__ import annotations

import ast
import itertools
import logging
import re
import sys
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from tracer.objects.sources import Guard
from tracer.record.frames import frames_between, interrupts, is_library, is_own
from tracer.record.python.cleanup import Protection, protection_at
from tracer.record.python.instrument import CALL_DISTANCE, is_instrumented
from tracer.record.refusal import LOST, MOVE_IT_OUT, Refusal, TrialStopped, Unsupported
from tracer.record.stacks import Stacks
from tracer.record.surroundings import Surroundings
from tracer.record.torch import settings
from tracer.record.torch.casts import AutocastBlocks
from tracer.trace import numbers
from tracer.trace.ir import Call, Check, Context, Site, Step, Value

MOST_STEPS = 200_000
_PRIVATE_NAME = re.compile(r"[ .]_[A-Za-z]")
logger = logging.getLogger("tracer")


class Origin(NamedTuple):
    """What the front end needs to know of a check that fails."""

    position: int  # How many steps came before.
    callees: tuple[Hashable, ...]


class Scope(NamedTuple):
    """A module that is being called."""

    path: str
    owner: str  # The path of the innermost module that is not one of torch's own layers.


class Tape:
    """Collects steps. Once it has a `refusal`, the call goes on as plain Python and what is added is ignored."""

    def __init__(self, outer_frame: types.FrameType) -> None:
        self.outer_frame: types.FrameType | None = outer_frame
        self.outer_exception = sys.exception()  # The one that the caller is handling.
        self.steps: list[Step] = []
        self.refusal: Refusal | None = None
        self.entry_settings = settings.read_settings()
        self.scopes = [Scope("", "")]
        self.callees: dict[int, tuple[int, Hashable]] = {}  # By a frame's id: its last one, and the offset then.
        self.guards_at_refusal: int | None = None
        self.guards: list[Guard] = []
        self.effects: dict[Step, tuple[Hashable, ...]] = {}  # Draws and lasting writes to tensors, with their callers.
        self.undoable: set[Call] = set()  # The effects that can be taken back if a check fails after them.
        self.edits: set[Step] = set()  # Steps that build or edit Python objects. They can wait.
        self.rechecks: list[Call] = []  # For another thread's write to what the edits overwrite.
        self.optional: set[Step] = set()  # Steps to drop if nothing reads their results.
        self.caught: dict[Step, tuple[Hashable, ...]] = {}  # Steps after an effect, whose errors Python might handle.
        self.generators: weakref.WeakSet[Any] = weakref.WeakSet()  # The user's own that have handlers.
        self.surroundings = Surroundings()
        self.stacks = Stacks()
        self.open_managers = 0  # `with` blocks that might handle an exception.
        self.opaque_call = ""  # The name of the one that is being looked into, if any.
        self.opaque_start: tuple[types.FrameType, int] | None = None  # Its frame, and `open_managers` there.
        self.unseen_python = ""  # The name of an earlier call that may have changed any object.
        self.is_trial = False
        self.settings_changed = False
        self.autocast_blocks = AutocastBlocks()
        self._contexts: tuple[Context, ...] = ()
        self._cleanup_lines: set[tuple[int, int]] = set()  # Of `finally` blocks around steps after an effect.
        self._positions: dict[tuple[int, int], tuple[Any, ...]] = {}

    def refuse(self, cause: str, remedy: str = MOVE_IT_OUT, *, is_set_up: bool = False) -> None:
        """Give up on a trace. Call it before doing what the trace could not, which a trial must never reach."""
        if self.is_trial:
            raise TrialStopped
        if self.refusal is None:
            logger.debug("no trace, since %s", cause, stack_info=True)
            # Loggers fill their caches under a lock, and many messages are logged once.
            is_set_up |= any(frame.f_globals is vars(logging) for frame in self.frames())
            if _PRIVATE_NAME.search(cause) and (called := self.library_call()):
                cause = f"it calls {called}, {LOST}"
            self.refusal = Refusal(cause, remedy, self.site(), self.open_calls(), is_set_up)
            self.guards_at_refusal = len(self.guards)

    def give_up(self, error: Exception) -> None:
        """Refuse for an exception of the recorder's own work. The program must go on, unless it was interrupted."""
        if isinstance(error, Unsupported):
            self.refuse(error.cause, error.remedy, is_set_up=error.is_set_up)
        elif isinstance(error, RecursionError):
            self.refuse("what it returns, stores or passes on is nested too deeply")
        elif interrupts(error):
            raise error
        else:
            logger.debug("the recorder failed", exc_info=error)
            self.refuse(f"the recorder failed with {error!r}", "This is a bug in tracer; please report it.")

    def frames(self) -> Any:
        return frames_between(sys._getframe(1), self.outer_frame)

    def open_calls(self) -> tuple[Hashable, ...]:
        callees = self.callees
        calls = [(frame.f_lasti, *callees[id(frame)]) for frame in self.frames() if id(frame) in callees]
        return tuple([key for now, then, key in reversed(calls) if 0 < now - then <= CALL_DISTANCE])

    def site(self) -> Site:
        """The innermost line of the user's own code; if there is none, of a layer of torch's."""
        found = None
        for frame in self.frames():
            if not is_library(frame.f_code.co_filename):
                found = frame
                break
            if found is None and frame.f_code.co_name == "forward":
                found = frame
        if found is None:
            return Site(*self.scopes[-1])
        code, offset = found.f_code, found.f_lasti
        if (id(code), offset) not in self._positions:
            position = next(itertools.islice(code.co_positions(), offset // 2, None))
            self._positions[id(code), offset] = code.co_filename, *(number or 0 for number in position)
        return Site(*self.scopes[-1], *self._positions[id(code), offset])

    def library_call(self) -> str:
        """If a library is at work for the user's line: what that line calls, as it spells it."""
        frame = next((frame for frame in self.frames() if not is_own(frame.f_code.co_filename)), None)
        if frame is None or not is_library(frame.f_code.co_filename):
            return ""
        try:
            expression = ast.parse(self.site().expression, mode="eval").body
        except SyntaxError:
            expression = None
        if isinstance(expression, ast.Call):
            return ast.unparse(expression.func)
        public = [part for part in str(frame.f_globals.get("__name__")).split(".") if not part.startswith("_")]
        return f"a function of {'.'.join(public)}"

    def contexts(self) -> tuple[Context, ...]:
        if self.settings_changed:
            self.settings_changed = False
            self._contexts = settings.contexts_between(self.entry_settings, settings.read_settings())
        return self._contexts

    def add(self, call: Call, *, may_raise: bool = True) -> Call:
        call.site, call.contexts = self._noted_site(), self.contexts()
        self.steps.append(call)
        self.autocast_blocks.note(call)
        if not may_raise:
            self.optional.add(call)
        elif (self.effects or self.opaque_start) and not numbers.cannot_raise(call):
            if self.opaque_start:
                self._refuse_inner_handlers(*self.opaque_start)
            if self.effects:
                self._note_handlers(call)
        if len(self.steps) > MOST_STEPS:
            self.refuse(f"it makes more than {MOST_STEPS:,} calls", "Jit the body of its loop instead.")
        return call

    def _noted_site(self) -> Site:
        site = self.site()
        in_a_block = self.open_managers > 0 or any(generator.gi_suspended for generator in self.generators)
        self.surroundings.note(site, _with_handlers(self.frames()), in_a_block=in_a_block)
        return site

    def read(self, target: Any, *args: Any, hint: str = "found") -> Value:
        """Add a call that cannot fail, and whose result is no tensor."""
        value = Value(hint)
        self.add(Call(target, args, result=value), may_raise=False)
        return value

    def check(self, value: Value, expected: Any) -> None:
        origin = Origin(len(self.steps), self.open_calls())
        self.steps.append(Check(value, expected, self._noted_site(), self.contexts(), origin))

    def add_effect(self, call: Call) -> None:
        """Mark a step that was added as one that must happen exactly once."""
        self.before_effect()
        if not self.effects:
            self._note_handlers(call)
        self.effects[call] = self.open_calls()

    def add_edit(self, call: Call) -> None:
        self.steps.append(call)
        self.edits.add(call)

    def drop_last_edit(self) -> None:
        if not self.refusal:
            self.edits.remove(self.steps.pop())

    def before_effect(self) -> None:
        """An error after the first effect ends a replay there, without the `finally` blocks that Python would run."""
        if self.is_trial:
            raise TrialStopped
        if self._is_cleaning_up():
            self.refuse("a `finally` block has an effect that must follow any error of an earlier torch call")

    def before_reading_progress(self) -> None:
        """Before a read of what the call itself made or wrote, which an earlier error would have left otherwise."""
        if self._cleanup_lines and self._is_cleaning_up():
            self.refuse("a `finally` block reads what an error of an earlier torch call would have left otherwise")

    def _is_cleaning_up(self) -> bool:
        """Whether a `finally` block is running whose `try` block had a step after an effect."""
        lines = self._cleanup_lines
        return bool(lines) and any((id(frame), frame.f_lineno) in lines for frame in self.frames())

    def _refuse_inner_handlers(self, start: types.FrameType, managers: int) -> None:
        """An opaque call runs its own Python on a replay, where a handler would lead it down an unknown path."""
        protections = _protections(frames_between(sys._getframe(), start))
        if self.open_managers > managers or any(protection.may_catch for _, protection in protections):
            self.refuse(f"{self.opaque_call} might handle an error of a call that it makes", "Move the `try` out.")

    def _note_handlers(self, call: Call) -> None:
        frames = [*self.frames()]
        self.stacks.note(call.site, frames)
        # Inside an `except` block, an error would name the one being handled.
        may_catch = self.open_managers > 0 or sys.exception() is not self.outer_exception
        for frame, protection in _protections(frames):
            may_catch |= protection.may_catch
            self._cleanup_lines.update((id(frame), line) for line in protection.finally_lines)
        for generator in self.generators:  # An error would close these, and so run their `finally` blocks.
            if generator.gi_suspended and generator.gi_frame:
                may_catch |= any(protection_at(generator.gi_code, generator.gi_frame.f_lasti))
        if may_catch:
            self.caught[call] = self.open_calls()


def _with_handlers(frames: Iterable[types.FrameType]) -> Iterator[types.FrameType]:
    return (frame for frame in frames if frame.f_code.co_exceptiontable and is_instrumented(frame.f_code))


def _protections(frames: Iterable[types.FrameType]) -> Iterator[tuple[types.FrameType, Protection]]:
    return ((frame, protection_at(frame.f_code, frame.f_lasti)) for frame in _with_handlers(frames))

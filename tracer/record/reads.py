"""What the running Python can read, beyond what its bytecode names. The guards are made from this and the snapshot."""

from __future__ import annotations

import os
import types
from collections.abc import Sequence
from typing import Any

import torch

from tracer import torch_private
from tracer.pytree.constants import is_constant
from tracer.record import bytecode, c_calls
from tracer.record.bytecode import Chain
from tracer.record.facts import facts_of
from tracer.record.frames import evaluate, is_library, is_library_file
from tracer.record.kinds import ABSENT
from tracer.record.refusal import Refusal
from tracer.record.symbols import is_symbol
from tracer.record.tape import OWN_FILES, Tape

_TREE_FILES = tuple(OWN_FILES[0] + name for name in ("pytree", "pretty.py", os.path.join("frontend", "key.py")))


class Code:
    """A code object that has run."""

    __slots__ = (
        "assigns",
        "has_entry_work",
        "is_followed",
        "is_own",
        "namespace",
        "switches",
        "typed",
        "whole_dicts",
    )

    def __init__(self, frame: types.FrameType) -> None:
        code, self.namespace = frame.f_code, frame.f_globals
        self.is_own = code.co_filename.startswith(OWN_FILES)
        self.is_followed = not self.is_own and not code.co_filename.startswith(torch_private.PLUMBING)
        # Early releases of 3.12 raise no event for the pybind11 methods with which these switch a setting.
        self.switches = not self.is_own and not self.is_followed and code.co_name in ("__enter__", "__exit__")
        self.has_entry_work = self.switches
        self.whole_dicts: Sequence[Chain | None] = ()
        self.typed: Sequence[Chain] = ()
        self.assigns: Sequence[Chain] = ()


class Reads:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.snapshot = tape, tape.snapshot
        self.settings: dict[Any, None] = {}  # Getters, which the guards call again.
        self.compares_identity = self.probes_attributes = self.uses_trees = False
        self.opened_too_late: Refusal | None = None
        self.open_frames: list[tuple[types.FrameType, list[Chain], Sequence[Chain]]] = []  # With work on return.

    def add_code(self, frame: types.FrameType) -> Code:
        """Follow what code that runs for the first time can read."""
        code, known = frame.f_code, Code(frame)
        if code.co_filename.startswith(_TREE_FILES):
            # The tree library reads whatever its registry says, and tells containers apart by identity.
            self.uses_trees = self.compares_identity = self.probes_attributes = True
            self.snapshot.open_all()
        if known.is_followed:
            facts = facts_of(code)
            self.snapshot.add_code(code, facts, frame.f_globals)
            self.compares_identity |= facts.compares_identity
            self.probes_attributes |= facts.catches_attribute_errors
            if facts.uses_is:
                self.tape.files_that_use_is.add(code.co_filename)
            if self.tape.is_rehearsal and facts.typed:
                if None in facts.typed and not is_library_file(code.co_filename):
                    raise Refusal("it asks for the exact type of what may be a run-time number", "Use isinstance.")
                known.typed = [chain for chain in facts.typed if chain]
            known.whole_dicts, known.assigns = facts.whole_dicts, () if is_library(frame) else facts.assigns
            known.has_entry_work = bool(known.whole_dicts or known.typed or known.assigns)
        return known

    def enter(self, frame: types.FrameType, known: Code) -> None:
        self.tape.settings_changed |= known.switches
        late = [c for c in known.whole_dicts if c and c.kind == "once" and not self.tape.history.opens_old_objects]
        for chain in known.whole_dicts:
            if chain not in late:
                self._open(frame, chain, is_current=not chain or chain.kind not in ("once", "variable"))
        _pin_symbols(frame, known.typed)
        if late or known.typed:
            self.open_frames.append((frame, late, known.typed))

    def leave(self) -> None:
        frame, late, typed = self.open_frames.pop()
        _pin_symbols(frame, typed)
        if late:
            self._open_on_return(frame, late)

    def open_argument(self, frame: types.FrameType, *, with_class: bool) -> None:
        """For a call such as `vars(x)`."""
        chain = next(iter(bytecode.call_arguments(frame.f_code, frame.f_lasti)), None)
        self._open(frame, chain, with_class=with_class)

    def read_setting(self, getter: Any) -> None:
        try:
            can_be_asked_again = is_constant(getter())
        except (TypeError, RuntimeError) as error:
            # On a machine without the device that torch was built for, asking about it fails every time.
            if isinstance(error, RuntimeError) and not torch.accelerator.is_available():
                return
            can_be_asked_again = False
        if not can_be_asked_again:
            raise c_calls.refusal_for(getter)
        self.settings[getter] = None

    def pick_attribute(self, frame: types.FrameType) -> None:
        self.probes_attributes = True
        owner, chain, *_ = bytecode.call_arguments(frame.f_code, frame.f_lasti) or (None, None)
        name = evaluate(frame, chain)
        if type(name) is str:
            self.snapshot.add_names((name,))
            self.snapshot.settle()
        else:
            self._open(frame, owner, with_class=True)

    def _open(
        self, frame: types.FrameType, chain: Chain | None, *, is_current: bool = True, with_class: bool = False
    ) -> None:
        self.probes_attributes = True
        owner = evaluate(frame, chain) if is_current else ABSENT
        if owner is ABSENT:
            self.snapshot.open_all()
        else:
            self.snapshot.open(owner, with_class=with_class)

    def _open_on_return(self, frame: types.FrameType, chains: list[Chain]) -> None:
        """Mostly these are objects that the call made, as in `copy`. For any other it is too late now."""
        self.probes_attributes = True
        for chain in chains:
            owner = evaluate(frame, chain)
            if id(owner) in self.snapshot.seen or (owner is ABSENT and chain.attributes):
                self.tape.history.opens_old_objects = True
                self.opened_too_late = Refusal("it uses the __dict__ of an object that it picks as it runs")

    def refuse_unknown_closures(self) -> None:
        """A function that ran with a closure which the walk never found could have read anything."""
        ran = self.snapshot.ran
        made_here = {id(constant) for code in ran.values() for constant in code.co_consts}
        for key, code in ran.items():
            is_known = key in made_here or key in self.snapshot.code_with_function
            if {*code.co_freevars} - {"__class__"} and not is_known and not is_library_file(code.co_filename):
                raise Refusal(f"it calls {code.co_qualname}, whose closure no argument or state leads to")


def _pin_symbols(frame: types.FrameType, chains: Sequence[Chain]) -> None:
    """`type(n)` gives a symbol away without a look, so the path that follows holds for this number alone."""
    for chain in chains:
        if is_symbol(found := evaluate(frame, chain)):
            found.pin()

"""Calls that stay eager inside a trace: custom autograd functions, checkpoints, modules whose path keeps changing.

Such a call is given copies of the containers and objects in its arguments. What it returned and what it left in
those copies is then matched against what was recorded, and the tensors found there go on in the trace.
"""

from __future__ import annotations

import types
from typing import Any

import torch

from tracer import torch_private
from tracer.pytree.constants import constant_token, is_constant
from tracer.record import kinds
from tracer.record.builder import Builder
from tracer.record.changes import find_changes, identical
from tracer.record.operations import Operations, refuse_if_collective, tensors_in
from tracer.record.refusal import Refusal
from tracer.record.tape import Tape, memory_of
from tracer.trace import operators, runtime, undo
from tracer.trace.ir import Call, TensorInfo, Value, Varies


class Outcome:
    """The form of what an eager call returned and left behind. Calling it on another gives that one's new tensors."""

    __name__ = "new_tensors"

    def __init__(self, root: Any, known: tuple[Any, ...], *, sizes_count: bool) -> None:
        self._sizes_count = sizes_count
        self._form, self.tensors, self.objects = self._survey(root, known, None)

    def __call__(self, root: Any, known: tuple[Any, ...]) -> tuple[torch.Tensor, ...] | None:
        form, tensors, _ = self._survey(root, known, self._form)
        return tuple(tensors) if form == self._form else None

    def _survey(self, root: Any, known: tuple[Any, ...], expected: list[Any] | None) -> tuple[list[Any], ...]:
        places = {id(thing): place for place, thing in reversed(list(enumerate(known)))}
        form: list[Any] = []
        tensors, objects, waiting = [], [], [root]
        while waiting:
            thing = waiting.pop()
            if is_constant(thing):
                # Where a run-time number was passed on untouched, the same must happen to today's.
                token = expected[len(form)] if expected and len(form) < len(expected) else None
                is_passed_on = type(token) is int and token < len(known) and runtime.same(thing, known[token])
                form.append(token if is_passed_on else constant_token(thing))
            elif id(thing) in places:
                form.append(places[id(thing)])
            elif isinstance(thing, torch.Tensor):
                places[id(thing)] = len(known) + len(form)
                info = TensorInfo.of(thing)
                form.append(info if self._sizes_count else info._replace(shape=(thing.ndim,), stride=()))
                tensors.append(thing)
            else:
                form.append(self._open(thing, waiting))
                if not kinds.is_shared_constant(thing) and type(thing) is not tuple:
                    places[id(thing)] = len(known) + len(form) - 1
                    objects.append(thing)
        return form, tensors, objects

    @staticmethod
    def _open(thing: Any, waiting: list[Any]) -> Any:
        kind = kinds.kind_of(type(thing))
        if kind is None or kind.by_identity or kind is kinds.ARRAY:
            return type(thing), id(thing)
        contents, attributes = kind.read(thing)
        waiting += reversed([*contents, *attributes.values()])
        return type(thing), len(contents), tuple(attributes)


class Kept:
    """A container that an eager call may keep for its backward pass. On a replay it keeps a copy, which must do."""

    def __init__(self, thing: Any, hint: str, tape: Tape) -> None:
        self._thing, self._parts = thing, self._parts_of(thing)
        cause = f"{hint} is given a {type(thing).__name__} that outlives it, which its backward pass could use"
        self._refusal = Refusal(cause, "Pass it a tuple, or the items themselves.", tape.site())
        if id(thing) in tape.snapshot.seen:
            raise self._refusal

    def refuse_if_shared(self, builder: Builder) -> None:
        if builder.has_built(self._thing) or not identical(self._parts_of(self._thing), self._parts):
            raise self._refusal

    @staticmethod
    def _parts_of(thing: Any) -> list[Any]:
        kind: Any = kinds.kind_of(type(thing))
        contents, attributes = kind.read(thing)
        return [*contents, *attributes.values()]


class EagerCall:
    """One such call while it is being recorded."""

    def __init__(
        self, operations: Operations, frame: types.FrameType, callee: Any, hint: str, *inputs: Any, module: Any = None
    ) -> None:
        self.operations, self.frame, self.hint = operations, frame, hint
        tape = self.tape = operations.tape
        self.variables_read: list[Any] = []  # Context variables.
        self._variables_set = self._refuse_changes_to_state("before")
        self._builder = builder = Builder(tape, copies_arguments=True)
        args, kwargs = inputs
        target = builder.build(callee) if id(callee) in tape.snapshot.seen else tape.constant(callee, hint)
        nests = [builder.build(part) for part in args], {name: builder.build(part) for name, part in kwargs.items()}
        context = [(builder.build(variable), builder.build(variable.get())) for variable in self._variables_set]
        copies = tuple(value for _, value in builder.mutable)
        calls, ((args, kwargs), self._context, self._copies) = builder.finish((nests, context, copies))
        for call in calls:
            tape.add(call)
        self._attributes = _attributes_below(module)
        if self._attributes:
            self._saved = tape.read(
                runtime.copy_attributes, tape.constant(self._attributes, "attributes"), hint="saved"
            )
        self._call = tape.add(Call(target, tuple(args), kwargs, Value("returned"), eager=True))
        self._written: set[int] = set()
        self._has_gradients = tape.has_gradients()
        self._is_module = module is not None
        self._may_write = (
            [buffer for buffer in module.buffers() if id(buffer) in tape.snapshot.seen] if self._is_module else []
        )
        tape.is_listening = False

    def watch(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Notice the writes of a torch call that it makes."""
        refuse_if_collective(target)
        if operators.home_of(target)[1] in ("backward", "grad"):
            raise Refusal(f"{self.hint} runs a backward pass, which could not be taken back")
        for tensor in tensors_in(operators.written_arguments(target, args, kwargs)):
            memory = memory_of(tensor)
            if tensor.requires_grad and self._has_gradients:
                self.tape.note_final_write(tensor)
            if memory not in self._written and self.tape.is_rehearsal:
                for seen in self.tape.snapshot.tensors:
                    if memory_of(seen.value) == memory:
                        undo.save(self.operations.undo_log, seen.value)
            self._written.add(memory)

    def finish(self, returned: Any) -> None:
        tape, builder = self.tape, self._builder
        tape.is_listening = True
        self._refuse_changes_to_state("in")
        if any(variable in self._variables_set for variable in self.variables_read):
            call = self._call
            call.target, call.args = runtime.in_context, (self._context, call.target, *call.args)
        self._note_writes()
        if self._attributes:
            tape.check(tape.read(runtime.restore_attributes, self._saved), False)
        known = tuple(thing for thing, _ in builder.referred)
        edited = [thing for thing, _ in builder.mutable]
        outcome = Outcome((returned, *edited), known, sizes_count=not tape.is_rehearsal)
        for thing in outcome.objects:
            if id(thing) in tape.snapshot.seen and not any(thing is copied for copied in edited):
                raise Refusal(f"{self.hint}, which has to stay an eager call, returns part of the state")
        if self._has_gradients and not self._is_module:
            self.operations.kept_for_backward += [Kept(thing, self.hint, tape) for thing in edited]
        tensors, outcome.tensors, outcome.objects = outcome.tensors, [], []
        inputs = self._call.inputs()
        found = tape.read(outcome, (self._call.result, *self._copies), tuple(nest for _, nest in builder.referred))
        tape.check(tape.read(bool, found) if tensors else found, True if tensors else ())
        varies = Varies.WITH_VALUES if tape.is_rehearsal else Varies.NEVER
        name = self.hint.rpartition(".")[2] if not self.hint.endswith(".apply") else "applied"
        values = tuple(self.operations.bind(tensor, name, varies, inputs) for tensor in tensors)
        tape.add(Call(runtime.literal, (found,), result=values))
        self.operations.computed.append(Call(None, (self.hint,)))

    def _note_writes(self) -> None:
        self._written.update(map(memory_of, self._may_write))  # On a path that it did not take this time.
        if self._written:
            candidates = [seen.value for seen in self.tape.snapshot.tensors] + [t for t, _ in self._builder.referred]
            tensors = (thing for thing in candidates if isinstance(thing, torch.Tensor))
            written = [tensor for tensor in tensors if memory_of(tensor) in self._written]
            self._call.writes = tuple(dict.fromkeys(map(self.tape.value_of, written)))

    def _refuse_changes_to_state(self, when: str) -> list[Any]:
        """A replay defers its writes, so an eager call must not need or repeat one. Gives the context variables set."""
        variables = []
        for change in find_changes(self.tape.snapshot):
            if change.seen.kind is kinds.CONTEXT_VARIABLE:
                variables.append(change.seen.value)
            elif not (change.seen.is_argument and change.seen.kind.base):
                raise Refusal(f"{change.seen.path} is changed {when} {self.hint}, which has to stay an eager call")
        return variables


def _attributes_below(module: torch.nn.Module | None) -> list[dict[str, Any]]:
    """The dicts that the user's modules could write to, should a replay take them down another path."""
    own = [
        vars(inner)
        for inner in (module.modules() if module is not None else ())
        if not type(inner).__module__.startswith("torch.nn.")
    ]
    return own + [table for attributes in own for name in torch_private.MODULE_MEMBERS if (table := attributes[name])]

"""Calls that a trace keeps whole, because autograd has to see them: custom functions and checkpoints.

Their Python runs again on each replay. So it is recorded too, once, for its guards and checks alone: while those hold
it takes the same path, on which it has no effect but those on tensors.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from tracer import torch_private
from tracer.objects import kinds
from tracer.record.heap.builder import Builder
from tracer.record.python import contents
from tracer.record.recorder import Recorder
from tracer.record.refusal import Unsupported
from tracer.record.schedule import check_apart
from tracer.record.torch import paths
from tracer.trace import operators, runtime
from tracer.trace.ir import Call, Check, Doubt, Step, Value, Varies, doubt_of


def is_function_apply(method: Any) -> bool:
    """Whether a bound method is torch's own `apply` of an `autograd.Function`, in Python or in C."""
    owner: Any = getattr(method, "__self__", None)
    if not (issubclass(type(owner), type) and issubclass(owner, torch.autograd.Function)):
        return False
    return method.__name__ == "apply" and getattr(method, "__func__", None) is getattr(
        torch.autograd.Function.apply, "__func__", None
    )


def apply_function(recorder: Recorder, apply: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`cls.apply(...)` for an `autograd.Function`."""
    cls = apply.__self__
    methods = {"forward": recorder.call(getattr, cls, "forward")}
    if (setup := recorder.call(getattr, cls, "setup_context")) is not torch.autograd.Function.setup_context:
        methods["setup_context"] = setup
    if not is_function_apply(recorder.call(getattr, cls, "apply")):  # A trace calls it by that name.
        recorder.refuse(f"{cls.__name__} has an apply of its own")
    if type(recorder.lookup(cls, "__init_subclass__")) is classmethod:
        recorder.refuse(f"{cls.__name__} has an __init_subclass__, which a recording would set off")
    if recorder.tape.refusal:
        return apply(*args, **kwargs)
    opaque = _OpaqueCall(recorder, f"{cls.__name__}.apply")
    # `apply` looks `forward` up on the class, so only a subclass can lead it to the instrumented one.
    members = {name: staticmethod(opaque.observed(method)) for name, method in methods.items()}
    observed = type(cls)(cls.__name__, (cls,), {**members, "__module__": cls.__module__})
    setattr(observed, torch_private.BACKWARD_CLASS, getattr(cls, torch_private.BACKWARD_CLASS))
    return opaque.run(cls.apply, args, kwargs, lambda: observed.apply(*args, **kwargs))


def checkpoint(recorder: Recorder, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.utils.checkpoint.checkpoint(function, ...)`."""
    if not args or "context_fn" in kwargs or kwargs.get("use_reentrant") is None:
        recorder.refuse("it calls checkpoint with a context_fn, or without use_reentrant")
        return target(*args, **kwargs)
    opaque = _OpaqueCall(recorder, "checkpoint")
    return opaque.run(target, args, kwargs, lambda: target(opaque.observed(args[0]), *args[1:], **kwargs))


def _is_a_look(step: Step) -> bool:
    """Whether Python learns something of a tensor there."""
    return isinstance(step, Check) or any(value.number is not None for value in step.outputs())


class _OpaqueCall:
    """One such call while it is being recorded."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        self._recorder: Recorder | None = recorder  # The backward pass may call what `observed` gave, much later.
        self.name = name
        self._context: list[tuple[Any, Any]] = []
        self._returned: list[Value] = []
        self._lost: set[Any] = set()  # The inner values that only the call itself can give.

    def observed(self, function: Any) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._recorder is None:
                return function(*args, **kwargs)
            self._recorder.tape.settings_changed = True
            result = self._recorder.call(function, *args, **kwargs)
            self._note_results(self._recorder, result)
            return result

        return call

    def _note_results(self, recorder: Recorder, result: Any) -> None:
        """Autograd may hand out views of these, and no step need have used them."""
        try:
            items = contents.items_of(recorder, result) if type(result) in (tuple, list) else [result]
            self._returned += [recorder.tensors.value_of(item) for item in items if isinstance(item, torch.Tensor)]
        except Exception as error:
            recorder.tape.give_up(error)

    def run(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], real_call: Callable[[], Any]) -> Any:
        recorder = self._recorder
        assert recorder
        tape, builder = recorder.tape, Builder(recorder, at_once=True)
        try:
            tape.before_effect()
            call = Call(
                target, tuple(map(builder.build, args)), {k: builder.build(v) for k, v in kwargs.items()}, eager=True
            )
            paths.fix_requires_grad(recorder, call)
        except Exception as error:
            tape.give_up(error)
        outer, tape.opaque_call, start = tape.opaque_call, self.name, len(tape.steps)
        outer_start, tape.opaque_start = tape.opaque_start, (sys._getframe(), tape.open_managers)
        values = {variable: variable.get() for variable in recorder.context_variables}
        outer_reader, recorder.before_opaque_read = (
            recorder.before_opaque_read,
            functools.partial(self._pass_on, builder, values),
        )
        try:
            result = real_call()
        except BaseException as error:
            tape.refuse(f"{self.name} raises {type(error).__name__}")
            raise
        finally:
            tape.opaque_call, tape.settings_changed, self._recorder = outer, True, None
            tape.opaque_start, recorder.before_opaque_read = outer_start, outer_reader
        try:
            if not tape.refusal:
                self._finish(recorder, call, start, result)
        except Exception as error:
            tape.give_up(error)
        return result

    def _pass_on(self, builder: Builder, values: dict[Any, Any], variable: Any) -> None:
        """A trace leaves out the setting of context variables, so one that this call reads is set around it."""
        try:
            if variable in values:
                self._context.append((builder.build(variable), builder.build(values.pop(variable))))
        except Exception as error:
            builder.recorder.tape.give_up(error)

    def _finish(self, recorder: Recorder, call: Call, start: int, result: Any) -> None:
        tape, known = recorder.tape, recorder.tensors
        inner = [step for step in tape.steps[start:] if isinstance(step, Call)]
        made = {value for step in inner for value in step.outputs()}
        roots = {root for step in inner for value in step.writes for root in known.memory(value)}
        items = result if type(result) in (tuple, list) else [result]
        # A custom function gives back an argument itself only if it marked that as dirty, and so changed its history.
        returned = {known.known(item) for item in items if isinstance(item, torch.Tensor)}
        dirty = {value for value in call.inputs() if value in returned and is_function_apply(call.target)}
        call.writes = tuple(sorted(roots - made | dirty, key=lambda value: value.hint))
        is_effect = any(step in tape.effects for step in inner) or any(map(known.is_outside, dirty))
        varies = max((v.tensor.varies for step in inner for v in step.outputs() if v.tensor), default=Varies.NEVER)
        used = (*(value for step in inner for value in step.inputs()), *self._returned)
        read = [value for value in used if value.tensor and value not in made]
        varies = max([varies, *(value.tensor.varies for value in (*call.inputs(), *read) if value.tensor)])
        tape.steps[start:] = kept = self._kept_for_checks(recorder, tape.steps[start:])
        if call.writes and any(map(_is_a_look, kept)):  # Those now come before the writes.
            looked_at = {root for step in kept for value in step.inputs() for root in known.memory(value)}
            outside = known.outside.keys()
            tape.steps[start:start] = check_apart(outside & looked_at, outside & roots, tape.site())
        if not all(isinstance(item, torch.Tensor) or kinds.is_constant(item) for item in items):
            raise Unsupported(f"{self.name} returns something else than tensors")
        numbers = [recorder.symbols.in_trace(item) for item in items if not isinstance(item, torch.Tensor)]
        if any(type(number) is Value and number in self._lost for number in numbers):
            raise Unsupported(f"{self.name} returns a number that follows from a write or a random draw")
        marks = known.may_be_aliases, known.views_or_copies, known.may_require_grad
        values = []
        for item in items:
            value = None
            if isinstance(item, torch.Tensor):
                inside = known.known(item)
                sizes = known.sizes_of(inside) if inside else None
                value = known.bind(item, self.name.rpartition(".")[0].lower() or self.name, varies)
                shared = [inside] if inside else [*call.inputs(), *read]
                known.share_memory(value, [each for each in shared if each.number is None])
                value.doubt = doubt_of(shared) | doubt_of(call.inputs()) & Doubt.HISTORY
                for marked in marks:
                    marked.update([value] if inside in marked else ())
                if sizes is not None:
                    known.set_sizes(value, tuple(None if size in self._lost else size for size in sizes))
            values.append(value)
        call.result = tuple(values) if items is result else values[0]
        if self._context:
            call.target, call.args = runtime.in_context, (self._context, call.target, *call.args)
        tape.add(call)
        if is_effect or (tape.entry_settings["saved_tensor_hooks"] and tape.entry_settings["grad"]):
            tape.add_effect(call)
        self._rebind(recorder, inner, made)

    def _rebind(self, recorder: Recorder, inner: list[Call], made: set[Value]) -> None:
        """A tensor that was written in place stands for the result of a step that is gone."""
        known = recorder.tensors
        origins: dict[Value, Value] = {}
        for step in inner:
            given = step.args[0] if step.target is runtime.literal else step.returned
            if type(given) is Value and type(step.result) is Value:
                origins[step.result] = origins.get(given, given)
        for value, tensor in known.alive().items() if self._lost else ():
            if value in made and value in self._lost and value.tensor:
                if (outer := origins.get(value, value)) in made:
                    known.forget(tensor)
                else:
                    renewed = known.renew(tensor, outer, value.tensor.varies)
                    renewed.doubt |= value.doubt
                    known.share_memory(renewed, [outer, value])  # As after `tensor.data = state`.

    def _kept_for_checks(self, recorder: Recorder, steps: list[Step]) -> list[Step]:
        """The inner steps that are free of effects. Those that no check needs are dropped later."""
        tape, known = recorder.tape, recorder.tensors
        kept: list[Step] = []
        may_write_any = False
        for step in steps:
            is_lost = any(
                value in self._lost
                or (may_write_any and value.tensor)
                or not self._lost.isdisjoint(known.memory(value))
                for value in step.inputs()
            )
            if isinstance(step, Check):
                if is_lost:
                    raise Unsupported(f"{self.name} takes a decision after a write or a random draw")
                kept.append(step)
            elif step in tape.caught and is_lost:
                raise Unsupported(f"{self.name} might handle an error after a write or a random draw")
            elif is_lost or step.writes or step.eager or step in tape.effects or operators.draws_random(step):
                tape.effects.pop(step, None)
                self._lost.update(step.outputs(), *map(known.memory, step.writes))
                may_write_any |= bool(step.eager and tape.unseen_python)
            else:
                tape.optional.add(step)
                tape.caught.pop(step, None)
                kept.append(step)
        return kept

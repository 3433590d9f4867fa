"""All the guards of one recording."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracer.guards import portable, rules, wording
from tracer.guards.code import GuardWriter
from tracer.guards.state import BulkCheck
from tracer.guards.tensors import settings_differ, tensor_check
from tracer.guards.wording import Difference
from tracer.objects import readers
from tracer.objects.kinds import ABSENT, counts_by_identity, is_constant_nest
from tracer.objects.sources import ARGS, KWARGS, Guard, Source, TensorSpec, Test
from tracer.record import Capture, comes_from_outside, read_settings
from tracer.trace.ir import TensorInfo
from tracer.trace.names import Names
from tracer.trace.source import define

_LOCALS = "args kwargs found MISSED hit run log result error counts stopped broken uses".split()
_LARGE_STATE = 64  # Guards. From here on, checking them in bulk repays what it costs to start.
# Attention has guards of its own, autocast tells its dtype where that matters, and overrides are off during a miss.
_UNTOLD = ("attention", "autocast_dtypes", "subclass_overrides")
_SETTING_NAMES = {"grad": "grad mode", "inference": "inference mode"}


class Guards:
    """The conditions under which a trace holds. Of the recording it keeps only the state, which counts by identity."""

    def __init__(self, capture: Capture) -> None:
        self.settings, self.inputs, self.weakly_held = capture.settings, capture.inputs, capture.weakly_held
        self.all = capture.guards
        self._distinct, self._state_ids = capture.distinct, capture.state_ids
        self.on_state: list[Guard] = []
        self.on_inputs: list[Guard] = []  # On the arguments, and on state that keeps being rebound.
        fetched = set(self.inputs)
        for guard in self.all:
            (self.on_state if rules.is_on_state(guard) and guard.source not in fetched else self.on_inputs).append(
                guard
            )
        # These take their example from now, so they cannot wait until the code is written.
        self._names = Names(_LOCALS)
        self._settings_differ = settings_differ(self.settings, self._names)
        self._input_tensors = [guard for guard in self.on_inputs if guard.test is Test.IS_TENSOR]
        self._check_inputs = tensor_check(
            [(capture.examples[g.source], g.expected) for g in self._input_tensors] or [_probe()]
        )
        weights = [(guard.source.value, guard.expected) for guard in self.on_state if guard.test is Test.IS_TENSOR]
        self._check_weights = weights and functools.partial(tensor_check(weights), *(tensor for tensor, _ in weights))

    # As code.

    def compile(self, ending: Callable[[list[str]], list[str]], namespace: dict[str, Any]) -> Callable[[Any, Any], Any]:
        """A function of `args` and `kwargs` that returns `MISSED` unless the guards hold.

        It then runs what `ending` writes for the names of the trace's inputs.
        """
        statements, inputs = self._code
        return self._define(statements, ending(inputs), namespace)

    def _define(self, statements: list[str], ending: list[str], namespace: dict[str, Any]) -> Callable[..., Any]:
        lines = ["try:", *(f"    {line}" for line in statements or ["pass"]), "except broken as error:"]
        lines += [
            f"    if {self._names.bind(comes_from_outside, 'comes_from_outside')}(error): raise",
            "    return MISSED",
        ]
        body = "".join(f"    {line}\n" for line in (*lines, *ending))
        namespace = {**self._names.bound, "broken": rules.BROKEN_PATH, **namespace}
        return define("hit", f"def hit(args, kwargs):\n{body}", namespace)

    @functools.cached_property
    def _code(self) -> tuple[list[str], list[str]]:
        writer = GuardWriter(self.on_inputs, self._names, "return MISSED")
        writer.require(self._settings_differ)
        plain = {guard.source for guard in self._input_tensors if guard.expected.cls is torch.Tensor}
        for guard in self.on_inputs:
            if guard.test is not Test.IS_TENSOR and not (guard.test is Test.HAS_TYPE and guard.source in plain):
                writer.add(guard)
        tensors = [writer.variable(guard.source) for guard in self._input_tensors] or [writer.bind(_probe()[0])]
        for guard in self._input_tensors:  # Torch's check aborts the process on a nested tensor.
            if guard.expected.cls in (torch.Tensor, torch.nn.Parameter) and not guard.source.is_fixed:
                tensor = writer.variable(guard.source)
                writer.require(f"{writer.other_type(tensor, guard.expected.cls)} or {tensor}.is_nested")
        writer.require(f"not {writer.bind(self._check_inputs)}({', '.join(tensors)})")
        for guard in self._input_tensors:
            if guard.expected.free_dims and guard.source in plain:
                writer.require(f"not {writer.variable(guard.source)}.numel()")
        if self._distinct:
            writer.lines.append(f"found = {{{', '.join([f'id({writer.variable(each)})' for each in self._distinct])}}}")
            writer.require(
                f"len(found) != {len(self._distinct)} or not found.isdisjoint({writer.bind(self._state_ids)})"
            )
        inputs = [writer.variable(source) for source in self.inputs]
        return writer.lines + self._state_code, inputs

    @functools.cached_property
    def _state_code(self) -> list[str]:
        writer = GuardWriter((), self._names, "return MISSED")
        guards = [guard for guard in self.on_state if guard.test is not Test.IS_TENSOR]
        if len(guards) > _LARGE_STATE:
            bulk = BulkCheck(guards)
            writer.require(f"not {writer.bind(bulk.__call__)}()")
            guards = bulk.rest
        for guard in guards:
            writer.add(guard)
        if self._check_weights:
            writer.require(f"not {writer.bind(self._check_weights)}()")
        return writer.lines

    def state_holds(self) -> bool:
        """Check the state alone, as a hit does."""
        return self._check_state((), {})

    @functools.cached_property
    def _check_state(self) -> Callable[..., bool]:
        return self._define(self._state_code, ["return True"], {"MISSED": False})

    def inputs_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        inputs = self._fetch(args, kwargs)
        if inputs is None:
            raise ValueError("this trace does not fit that call. Use the arguments and grad mode that it was made for.")
        return inputs

    @functools.cached_property
    def _fetch(self) -> Callable[..., list[Any] | None]:
        return self.compile(lambda inputs: [f"return [{', '.join(inputs)}]"], {"MISSED": None})

    def argument_source(self) -> str:
        return portable.argument_source(self.on_inputs, self.inputs)

    # As words.

    def failures(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[Guard, Any]]:
        """Each guard that fails for a call, with what it found. What lies beyond a failed guard is left out."""
        failed: set[Source | None] = set()
        for guard in self.on_inputs if self.state_holds() else self.all:
            source: Source | None = guard.source
            while failed and source is not None and source not in failed:
                source = source.parent
            if source is not None and source in failed:
                continue
            try:
                found = rules.subject(guard, args, kwargs)
                if rules.passes(guard, found, args, kwargs):
                    continue
            except rules.BROKEN_PATH:
                if guard.source.read is not readers.index:
                    continue
                found = ABSENT
            is_outline = guard.source.read in (readers.length, readers.members)
            failed.add(guard.source.parent if is_outline else guard.source)
            yield guard, found

    def holds_a_lost_object(self) -> bool:
        """Whether the path to some data of the state, such as a tensor or a layer, leads elsewhere by now."""
        failed = [guard for guard in self.on_state if guard.test is Test.IS and not rules.holds_on_state(guard)]
        # A program may switch between a few classes or members of an enumeration, which matter only for their tensors.
        if not all(counts_by_identity(type(guard.expected)) or is_constant_nest(guard.expected) for guard in failed):
            return True
        lost = {id(guard.expected) for guard in failed}
        for guard in self.on_state:
            source: Source | None = guard.source if guard.test is Test.IS_TENSOR else None
            while source is not None and id(source.value) not in lost:
                source = source.parent
            if source is not None:
                return True
        return False

    def setting_differences(self) -> list[Difference]:
        now = read_settings()
        changed = (name for name, setting in self.settings.items() if setting != now[name] and name not in _UNTOLD)
        return [
            Difference(
                _SETTING_NAMES.get(name, name.replace("_", " ")), *map(wording.show, (self.settings[name], now[name]))
            )
            for name in changed
        ]

    def lines(self) -> Iterator[str]:
        """The steps by which Python finds an attribute are left out: the line for what it found stands for them."""
        yield from self._head()
        found = {guard.source.args[:1] for guard in self.on_state if guard.expected is not ABSENT}
        yield from _listed([guard for guard in self.on_state if not _is_on_the_way(guard, found)])

    def summary(self, most: int) -> list[str]:
        head = list(self._head())
        if len(head) > most:
            head[most:] = [f"and {len(head) - most} more on the inputs"]
        count = sum(guard.test is Test.IS_TENSOR for guard in self.on_state)
        return [*head, f"state: {f'{count} tensors and ' if count else ''}the attributes and globals that it read"]

    def _head(self) -> Iterator[str]:
        modes = [name for name in ("inference", "autocast", "deterministic") if self.settings[name]]
        yield ", ".join([f"grad mode {'on' if self.settings['grad'] else 'off'}", *modes])
        yield from _listed([guard for guard in self.on_inputs if not _goes_without_saying(guard)])


def _listed(guards: list[Guard]) -> Iterator[str]:
    """One line for each path. A tensor's metadata says more than its type or identity."""
    described = {guard.source: guard for guard in guards}
    known: dict[int, str] = {}
    return (f"{source.as_code(known)}: {wording.expectation(guard)}" for source, guard in described.items())


def _is_on_the_way(guard: Guard, found: set[tuple[Any, ...]]) -> bool:
    if guard.expected is ABSENT:
        return guard.source.args[:1] in found
    return guard.test is Test.IS and type(guard.expected) in (dict, OrderedDict)


def _goes_without_saying(guard: Guard) -> bool:
    """The outline of the call, and that a method is not shadowed by an attribute."""
    source = guard.source
    if source.parent in (ARGS, KWARGS) and not source.label:
        return True
    is_attribute = source.parent is not None and source.parent.read in readers.NAMESPACES
    return source.read in (readers.has_attributes, readers.instance_dict) or (is_attribute and guard.expected is ABSENT)


@functools.cache
def _probe() -> tuple[torch.Tensor, TensorSpec]:
    """With no tensor to check, one of its own tells the guard about dispatch modes and transforms."""
    with torch.inference_mode(False):
        tensor = torch.empty(0, device="cpu")
    return tensor, TensorSpec(torch.Tensor, TensorInfo.of(tensor), frozenset())

"""The guard on inputs: straight-line Python that takes the arguments apart and checks their form."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any, NamedTuple

import torch

from tracer.frontend.guards import watches
from tracer.frontend.guards.partition import Partition
from tracer.frontend.guards.state import StateGuard
from tracer.frontend.guards.tensors import Read, describe_tensor, tensor_check
from tracer.frontend.guards.watches import is_plain_constant, show
from tracer.pytree import layout
from tracer.record import Recording, kinds, subscripts
from tracer.record.kinds import ABSENT
from tracer.record.paths import Path
from tracer.record.refusal import Refusal
from tracer.record.seen import Arguments, Key, Seen
from tracer.record.subscripts import Reach
from tracer.record.symbols import is_symbol, unwrapped
from tracer.trace.ir import TensorInfo, Value
from tracer.trace.names import Names
from tracer.trace.runtime import same

MOST_INPUTS = 30_000


class Expectation(NamedTuple):
    """What is asked of one input, in words, and what the recorded call had there."""

    path: Path
    asked: str
    had: str
    token: Any  # Tells apart things that read alike.

    @property
    def is_lax(self) -> bool:
        """Whether anything of its type will do."""
        return self.asked.startswith("any ")


class InputGuard:
    """For a call that could not be recorded it is lax: sizes, and numbers that have varied, do not count."""

    def __init__(self, recording: Recording, partition: Partition, state: StateGuard, names: Names) -> None:
        self.lines: list[str] = []
        self.variables: dict[Value, str] = {}  # The inputs of the trace.
        self.expectations: dict[int, Expectation] = {}
        self.weakly_held = [weakref.ref(seen.value) for seen in partition.weakly_held]
        self._recording, self._partition, self._names = recording, partition, names
        self._named: dict[Seen, str] = {}
        self._reads: dict[str, Read] = {}
        self._conditions: list[str] = []
        self._waiting: deque[tuple[Seen, str]] = deque()
        self._reach: dict[str, Reach] = {}  # By variable: the part of it that the function can get at.
        self._reached: dict[str, dict[int, Reach]] = {}  # For containers of which only these places count.
        self._count = 0
        self._take_apart(recording.snapshot.arguments)
        rebound = [(seen, key) for seen, keys in partition.state.items() for key in keys if not recording.refusal]
        if rebound:
            self._look_inside()
            self._flush()
            self.lines += state.test(names)
            for holder, key in rebound:
                self._rebound(holder, key, state.by_holder[holder, isinstance(key, str)])
        self._check_tensors()
        self._check_distinct()
        self._flush()
        if not rebound:
            self.lines += state.test(names)

    def _require(self, failure: str) -> None:
        self._conditions.append(failure)

    def _flush(self) -> None:
        if self._conditions:
            self.lines.append(f"if {' or '.join(self._conditions)}: return MISSED")
            self._conditions = []

    def _assign(self, source: str, count: int | None = None) -> list[str]:
        """One new variable for `source`, or `count` of them to unpack it into."""
        self._flush()
        first, self._count = self._count, self._count + (1 if count is None else count)
        if self._count > MOST_INPUTS:
            raise Refusal(f"its arguments have more than {MOST_INPUTS:,} parts", "Stack them into fewer tensors.")
        variables = [f"v{number}" for number in range(first, self._count)]
        if variables:
            self.lines.append(f"{', '.join(variables)}{'' if count is None else ','} = {source}")
        return variables

    def _bind(self, thing: Any) -> str:
        return self._names.bind(thing, "k")

    def _expect(self, path: Path, asked: str, had: str | None = None, token: Any = None) -> None:
        self.expectations[path.key] = Expectation(path, asked, had or asked, token)

    def _take_apart(self, arguments: Arguments) -> None:
        args, kwargs = arguments.split()
        self._require(f"len(args) != {len(args)}")
        self._require(f"[*kwargs] != {self._bind(list(kwargs))}" if kwargs else "kwargs")
        self._expect(arguments.path, f"({', '.join([*arguments.labels[: len(args)], *map('{}='.format, kwargs)])})")
        variables = self._assign("args", len(args)) + self._assign("kwargs.values()", len(kwargs))
        reach = subscripts.reach_of_arguments(self._recording.callee.function, arguments)
        self._reach.update((variables[place], beyond) for place, beyond in reach.items())
        self._check_entries(arguments, dict(enumerate(variables)))

    def _rebound(self, holder: Seen, key: Key, watch: Any) -> None:
        if holder.entry(key) is not ABSENT:
            source = (
                f"{self._bind(watch.read)}({self._bind(watch.subject)})" if watch.read else self._bind(watch.subject)
            )
            self._check_entries(holder, {key: self._assign(f"{source}[{key!r}]")[0]})

    def _check_entries(self, holder: Seen, variables: dict[Any, str]) -> None:
        for key, variable in variables.items():
            self._check(holder.entry(key), variable, holder.path_to(key))

    def _check(self, thing: Any, variable: str, path: Path) -> None:
        recording = self._recording
        seen = recording.snapshot.seen.get(id(thing))
        if is_symbol(thing) or type(thing) in (int, float):
            self._check_number(thing, variable, path)
        elif is_plain_constant(thing) and (seen is None or seen.is_shared or seen in self._partition.state):
            self._check_constant(thing, variable)
            self._expect(path, show(thing))
            self._provide(seen, variable)
        elif seen in self._named:
            self._require(f"{variable} is not {self._named[seen]}")
            self._expect(path, f"the same object as {seen.path}")
        elif seen is None or seen in self._partition.state:
            self._check_identity(thing, seen, variable)
            self._expect(path, show(thing), token=id(thing))
        else:
            self._named[seen] = variable
            self._provide(seen, variable)
            if seen.kind is kinds.TENSOR:
                self._check_tensor(seen, variable, path)
            else:
                self._require(f"type({variable}) is not {self._bind(type(thing))}")
                if reached := subscripts.reached_items(seen, self._reach.get(variable)):
                    self._reached[variable] = reached
                self._expect(path, _outline(seen, bool(reached)), token=id(type(thing)))
                self._waiting.append((seen, variable))

    def _provide(self, seen: Seen | None, variable: str) -> None:
        if seen in self._recording.tape.outside:
            self.variables.setdefault(self._recording.tape.outside[seen], variable)

    def _check_number(self, number: Any, variable: str, path: Path) -> None:
        history, plain = self._recording.tape.history, unwrapped(number)
        history.note_number(path.key, plain)
        if is_symbol(number) or (self._recording.refusal and history.number_varies(path.key, plain)):
            self._require(f"type({variable}) is not {type(plain).__name__}")
            self._expect(path, f"any {type(plain).__name__}", repr(plain), type(plain))
            if is_symbol(number):
                self.variables[number.value] = variable
        else:
            self._check_constant(number, variable)
            self._expect(path, show(number), token=type(number))

    def _check_constant(self, constant: Any, variable: str) -> None:
        cls, bound = type(constant), self._bind(constant)
        if constant is None or cls in (bool, torch.dtype):
            self._require(f"{variable} is not {bound}")
        elif cls in (int, str) or (cls is float and constant and not math.isnan(constant)):
            self._require(f"type({variable}) is not {cls.__name__} or {variable} != {bound}")
        else:
            self._require(f"not {self._bind(same)}({variable}, {bound})")

    def _check_identity(self, thing: Any, seen: Seen | None, variable: str) -> None:
        if seen in self._partition.weakly_held:
            self._require(f"{variable} is not {self._bind(weakref.ref(thing))}()")
            self._require(f"type({variable}) is not {self._bind(type(thing))}")
            self._require(f"{variable}.__dict__ is not {self._bind(layout.instance_dict(thing))}")
            self._provide(seen, variable)
        else:
            self._require(f"{variable} is not {self._bind(thing)}")

    def _check_tensor(self, seen: Seen, variable: str, path: Path) -> None:
        tape, cls = self._recording.tape, type(seen.value)
        value = tape.outside.get(seen)
        if value is None or value.tensor is None or self._recording.refusal:
            self._require(f"type({variable}) is not {self._bind(cls)}")
            self._expect(path, f"any {cls.__name__}", f"a {cls.__name__}", torch.Tensor)
        else:
            self._reads[variable] = seen.value, value.tensor, tape.varying_dims.get(value, [])
            tape.history.note_shape(seen.path.key, value.tensor.shape)
            asked, had = (describe_tensor(value.tensor, cls, by_name=by_name) for by_name in (True, False))
            self._expect(path, asked, had, torch.Tensor)
        if seen.followed or self._recording.reads.probes_attributes:
            if variable in self._reads:
                self._require(f"type({variable}) is not {self._bind(cls)}")
            self._waiting.append((seen, variable))

    def _look_inside(self) -> None:
        while self._waiting:
            seen, variable = self._waiting.popleft()
            if seen.kind is kinds.ARRAY:
                self._require(
                    f"not {self._bind(watches.same_array)}({variable}, {self._bind(seen.attributes['copy'])})"
                )
            if seen.contents is not None:
                self._check_contents(seen, variable)
            if seen.kind.attributes:
                self._check_attributes(seen, variable)

    def _check_reached_items(self, seen: Seen, variable: str, reached: dict[int, Reach]) -> None:
        contents, is_dict = seen.contents or [], type(seen.value) is dict
        if not is_dict:
            self._require(f"len({variable}) != {len(contents)}")
        sources = (
            f"{variable}.get({self._bind(contents[place - 1])}, MISSED)" if is_dict else f"{variable}[{place}]"
            for place in reached
        )
        variables = dict(zip(reached, [self._assign(source)[0] for source in sources], strict=True))
        self._reach.update((variables[place], beyond) for place, beyond in reached.items())
        self._check_entries(seen, variables)

    def _check_contents(self, seen: Seen, variable: str) -> None:
        contents, cls = seen.contents or [], type(seen.value)
        if reached := self._reached.get(variable):
            return self._check_reached_items(seen, variable, reached)
        if cls is dict and all(type(key) is str for key in contents[::2]):
            self._require(f"[*{variable}] != {self._bind(contents[::2])}" if contents else variable)
            places, source = range(1, len(contents), 2), f"{variable}.values()"
        else:
            if seen.kind is kinds.FUNCTION:
                self._require(f"{variable}.__globals__ is not {self._bind(seen.value.__globals__)}")
            is_plain = cls is list or cls is tuple
            source = variable if is_plain else self._assign(f"{self._bind(seen.kind.contents)}({variable})")[0]
            self._require(f"len({source}) != {len(contents)}")
            places = range(len(contents))
        self._check_entries(seen, dict(zip(places, self._assign(source, len(places)), strict=True)))

    def _check_attributes(self, seen: Seen, variable: str) -> None:
        self._recording.tape.history.argument_names.update(seen.followed)
        is_plain = seen.kind.has_live_dict and kinds.has_plain_attributes(type(seen.value))
        source = f"{variable}.__dict__" if is_plain else f"{self._bind(seen.kind.attributes)}({variable})"
        if not seen.attributes:
            return self._require(source)
        (attributes,) = self._assign(source)
        self._require(f"[*{attributes}] != {self._bind(list(seen.attributes))}")
        variables = zip(seen.attributes, self._assign(f"{attributes}.values()", len(seen.attributes)), strict=True)
        self._check_entries(seen, {name: variable for name, variable in variables if name in seen.followed})

    def _check_tensors(self) -> None:
        self._look_inside()
        if self._recording.refusal:
            return
        # With no tensor to check, one of its own tells the guard about inference mode and transforms.
        reads = self._reads or {self._bind(probe := torch.empty(0)): (probe, TensorInfo.of(probe), [])}
        self._require(f"not {self._bind(tensor_check(list(reads.values())))}({', '.join(reads)})")
        for variable, (_, _, dims) in reads.items():
            if dims:
                self._require(f"not {variable}.numel()")

    def _check_distinct(self) -> None:
        """Two names for one object matter only to code that writes through one, or asks."""
        asks = self._recording.reads.compares_identity
        has_objects = any(seen.kind.base is object or seen.kind is kinds.FUNCTION for seen in self._named)
        if not (asks or has_objects or self._recording.changes) or self._recording.refusal:
            return
        counted = [name for seen, name in self._named.items() if type(seen.value) is not tuple]
        if counted:
            state = frozenset(id(seen.value) for seen in self._partition.state if not is_plain_constant(seen.value))
            (ids,) = self._assign("{" + ", ".join(f"id({name})" for name in counted) + "}")
            self._require(f"len({ids}) != {len(counted)} or not {ids}.isdisjoint({self._bind(state)})")


def _outline(seen: Seen, is_read_in_part: bool) -> str:
    name = type(seen.value).__name__
    if is_read_in_part and type(seen.value) is dict:
        return name
    if seen.kind is kinds.ARRAY:
        return show(seen.attributes["copy"].tolist())
    if seen.kind.base in (None, object) or seen.contents is None:
        return f"{name} with {', '.join(seen.attributes)}" if 0 < len(seen.attributes) < 12 else name
    items = kinds.split_contents(seen.kind, seen.contents)[0]
    if seen.kind.base in layout.MAPPINGS and items:
        return f"{name} with keys {show([key for key, _ in items])}"
    return f"{name} of {len(items)}"

"""Finds the steps that only repeat earlier ones: later layers of a stack, and later rounds of a loop."""

from __future__ import annotations

import functools
import itertools
import types
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tracer.pytree.constants import is_constant
from tracer.torch_private import operator_name
from tracer.trace import Trace
from tracer.trace.ir import Check, Step, Value
from tracer.views.rows import counted

_FEWEST_STEPS = 4  # A note in place of fewer saves the reader nothing.
_LEAST_SHARE = 0.6  # Of the first layer's calls, for a later layer to count as the same without the rest.
_LONGEST_ROUND = 200
_MOST_NAMED = 3
Path = tuple[str, ...]


class Repeat(NamedTuple):
    """Consecutive steps that need not be read."""

    steps: list[Step]
    note: str
    module: str  # The path of the module that holds them all.
    period: int = 0  # The steps in each round, if they are rounds of a loop.


class _Block(NamedTuple):
    """The steps of one call of a module."""

    path: Path
    span: range

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def is_layer(self) -> bool:
        return self.path[-1].isdigit()


_found: weakref.WeakKeyDictionary[Trace, dict[Step, Repeat]] = weakref.WeakKeyDictionary()


def repeated_steps(trace: Trace) -> Mapping[Step, Repeat]:
    """The steps that need not be read, each with the repeat that it is part of."""
    if trace not in _found:
        repeats = _Finder(trace.steps).find() + _Finder(trace.write_back).find()
        _found[trace] = {step: repeat for repeat in repeats for step in repeat.steps}
    return _found[trace]


class _Finder:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.values: list[list[Value]] = [[] for _ in steps]
        numbers: dict[object, int] = {}
        self.forms = [numbers.setdefault(form, len(numbers)) for form in map(_form_of, steps, self.values)]
        self.paths = _paths(steps)
        self.originals: dict[Hashable, str] = {}  # By signature, what to say of a block that has it.
        self.first_layers: dict[Path, _Block] = {}
        self.repeats: list[Repeat] = []
        self.left: list[list[int]] = [[]]  # The stretches between the repeated modules.

    def find(self) -> list[Repeat]:
        self._search(range(len(self.steps)), 0)
        for stretch in self.left:
            self._search_rounds(stretch)
        return self.repeats

    def _search(self, span: range, depth: int) -> None:
        """Look among the modules directly below the one that made the steps in `span`."""
        run: list[tuple[_Block, str]] = []
        for path, group in itertools.groupby(span, lambda index: self.paths[index][: depth + 1]):
            indices = list(group)
            block = _Block(path, range(indices[0], indices[-1] + 1))
            is_part = len(path) > depth and block.span != span  # Or it would repeat its own parent.
            original = self._original_of(block) if is_part else None
            if not (original and block.is_layer and run and run[-1][0].is_layer):
                self._close(run)
            if original:
                run.append((block, original))
            elif len(path) > depth:
                self._search(block.span, depth + 1)
            else:
                self.left[-1] += indices
        self._close(run)

    def _original_of(self, block: _Block) -> str | None:
        signature = self._signature(block.span)
        if signature in self.originals:
            return self.originals[signature]
        first = self.first_layers.setdefault(block.path[:-1], block) if block.is_layer else block
        # The first layer often computes something for all of them, such as a position bias.
        is_shorter = _LEAST_SHARE * len(first.span) <= len(block.span) < len(first.span)
        if is_shorter and block.span.start - first.span.stop < _FEWEST_STEPS and self._supplies_later_layers(first):
            forms = (self.forms[index] for index in first.span)
            if all(self.forms[index] in forms for index in block.span):
                self.originals[signature] = f"{first.name} without {len(first.span) - len(block.span)} of its calls"
                return self.originals[signature]
        self.originals[signature] = block.name
        return None

    def _supplies_later_layers(self, first: _Block) -> bool:
        made = {value for index in first.span for value in self.steps[index].outputs()}
        later = range(first.span.stop, len(self.steps))
        readers = {self.paths[at][: len(first.path)] for at in later if not made.isdisjoint(self.values[at])}
        return sum(path[:-1] == first.path[:-1] for path in readers) > 1

    def _signature(self, span: Sequence[int]) -> Hashable:
        """Equal for the same calls, wired together in the same way."""
        numbers: dict[Value, int] = {}
        wiring = [numbers.setdefault(value, len(numbers)) for index in span for value in self.values[index]]
        return tuple(self.forms[index] for index in span), tuple(wiring)

    def _close(self, run: list[tuple[_Block, str]]) -> None:
        indices = [index for block, _ in run for index in block.span]
        if len(indices) < _FEWEST_STEPS:
            self.left[-1] += indices
        else:
            first, last = run[0][0], run[-1][0]
            names = first.name + f" to {last.path[-1]}" * (first.path != last.path)
            if first.path == last.path and len(run) > 1:
                names += f", {len(run)} times"
            originals = list(dict.fromkeys(original for _, original in run))
            like = " or ".join(originals) if len(originals) <= _MOST_NAMED else "earlier layers"
            note = f"{names}: as {like}" if names != like else f"{names}: as before"
            self.repeats.append(Repeat([self.steps[index] for index in indices], note, ".".join(first.path[:-1])))
            self.left.append([])
        run.clear()

    def _search_rounds(self, stretch: list[int]) -> None:
        keys = [hash((self.forms[index], self.steps[index].site)) for index in stretch]
        for start, period, rounds in _periodic_runs(keys):
            steps = [self.steps[index] for index in stretch[start + period : start + period * rounds]]
            note = (
                f"{counted(rounds - 1, 'more time')}: as the last {counted(period, 'call') if period > 1 else 'call'}"
            )
            self.repeats.append(Repeat(steps, note, steps[-1].site.scope, period))


def _periodic_runs(keys: list[int]) -> Iterator[tuple[int, int, int]]:
    """Where a sequence goes round three times or more: the start, the period and the number of rounds."""
    start = 0
    while start < len(keys):
        longest = min(_LONGEST_ROUND, (len(keys) - start) // 3)
        for period in (period for period in range(1, longest + 1) if keys[start + period] == keys[start]):
            first, rounds = keys[start : start + period], 1
            while keys[start + rounds * period : start + (rounds + 1) * period] == first:
                rounds += 1
            if rounds >= 3 and (rounds - 1) * period >= _FEWEST_STEPS:
                yield start, period, rounds
                start += rounds * period - 1
                break
        start += 1


def _paths(steps: Sequence[Step]) -> list[Path]:
    """The module of each step. A shared module, whose path lies elsewhere, counts as part of the layer around it."""
    paths = [_path_of(step.site.module, step.site.scope) for step in steps]
    runs = [(layer, list(run)) for layer, run in itertools.groupby(range(len(steps)), lambda at: layer_of(paths[at]))]
    starts = {layer: run[0] for layer, run in reversed(runs)}
    for (layer, before), (home, guests), (same, after) in zip(runs, runs[1:], runs[2:], strict=False):
        is_from_elsewhere = not home or starts[home] < starts[layer]
        if layer and layer == same and is_from_elsewhere and 2 * len(guests) < len(before) + len(after):
            for index in guests:
                paths[index] = paths[before[-1]]
    return paths


@functools.lru_cache(maxsize=64)
def _path_of(*dotted: str) -> Path:
    module, scope = (tuple(path.split(".")) if path else () for path in dotted)
    return module if module[: len(scope)] == scope else scope


@functools.lru_cache(maxsize=64)
def layer_of(path: Path) -> Path:
    return next((path[: place + 1] for place, part in enumerate(path) if part.isdigit()), ())


def _form_of(step: Step, values: list[Value]) -> object:
    """What a step does, and to what shapes, whichever values it works on. Those are added to `values`."""
    if isinstance(step, Check):
        return _form((step.value, step.expected, *map(tuple, step.contexts)), values)
    return _form((step.target, step.args, step.kwargs or None, step.result, *map(tuple, step.contexts)), values)


def _form(nest: Any, values: list[Value]) -> object:
    cls = type(nest)
    if cls is Value:
        values.append(nest)
        return (nest.tensor.dtype, nest.tensor.shape) if nest.tensor else (type(nest.number),)
    if nest is None or cls is int or cls is types.BuiltinFunctionType or cls is types.MethodDescriptorType:
        return nest
    if cls is tuple or cls is list:
        return cls, *[_form(item, values) for item in nest]
    if cls is dict:
        return cls, *[_form(item, values) for item in nest.items()]
    if cls is slice:
        return cls, _form((nest.start, nest.stop, nest.step), values)
    # Each layer has helper objects of its own, such as kernels. Those of one name count as the same.
    return cls, repr(nest) if is_constant(nest) else operator_name(nest) or str(getattr(nest, "__name__", ""))

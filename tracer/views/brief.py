"""A trace written for reading only: temporaries are chained, `del`s and default arguments left out, repeats folded.

It is still valid Python, and a value that has a name has the one that it has in the full source.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import re
import types
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from tracer.trace import Trace, operators, runtime
from tracer.trace.expressions import Expressions
from tracer.trace.ir import Call, Check, Context, Step, Value, values_in
from tracer.trace.source import comment, describe
from tracer.views.listing import Listing
from tracer.views.repeats import Repeat, find_repeats
from tracer.views.rows import Row

_INDENT = "    "
_LONGEST_CHAIN = 100
_MOST_LISTED = 6
_WRITE_BACK = _INDENT + comment("write back")


class _Link(NamedTuple):
    """A line whose expression its one reader may take over."""

    value: Value
    text: str
    is_operator: bool


def brief(trace: Trace, *, fold: bool) -> Listing:
    return Listing(trace.name, "source", _BriefWriter(trace, fold).write_rows())


class _BriefWriter:
    def __init__(self, trace: Trace, fold: bool) -> None:
        self.trace, self.fold = trace, fold
        self.write = Expressions()
        self.write.text_of.update(trace.source.names)
        self.rows: list[Row] = []
        self.links: list[_Link] = []  # One for each of the last rows.
        self.contexts: tuple[Context, ...] = ()
        self.with_line = ""
        self.lines: dict[Step | None, list[str]] = defaultdict(list)
        for line in trace.source.lines:
            self.lines[line.step].append(line.text)
        repeats = find_repeats(trace.steps) + find_repeats(trace.write_back) if fold else []
        self.repeat_of = {step: repeat for repeat in repeats for step in repeat.steps}
        self.last_repeat: Repeat | None = None
        self.folded_values = {value for step in self.repeat_of for value in step.outputs()}
        everything = [*trace.steps, *trace.write_back, Call(None, (trace.result,))]
        self.uses = Counter(value for step in everything for value in step.inputs())
        self.shown = {value for step in everything if step not in self.repeat_of for value in step.inputs()}

    def write_rows(self) -> list[Row]:
        trace = self.trace
        self._header()
        for step in trace.steps:
            self._step(step)
        if trace.failure:
            ending = itertools.takewhile(lambda line: line.step is None, reversed(trace.source.lines[1:]))
            return self.rows + [Row(line.text) for line in ending][::-1]
        self.contexts = ()
        if _WRITE_BACK in self.lines[None]:
            self._add(comment("write back"), "")
        returned = self.write.of(self._abridged(trace.result)) if type(trace.result) is not Value else ""
        for call in trace.write_back:
            if call.result is trace.result and call.result and call.result not in self.write.text_of:
                returned = self._expression(call)[0]
            elif call in self.repeat_of:
                self._repeat(call)
            else:
                self._add(self._targets(call) + self._expression(call)[0], "")
        self._add(f"return {returned or self.write.of(trace.result)}", "")
        return self.rows

    def _header(self) -> None:
        first, *rest = self.lines[None]
        inputs = self.trace.inputs
        if self.fold and len(inputs) > _MOST_LISTED:
            by_pattern: dict[str, Value] = {}
            for value in inputs:
                by_pattern.setdefault(re.sub(r"\d+", "", value.hint), value)
            if len(kept := list(by_pattern.values())) < len(inputs):
                kinds = ", ".join(describe(value) or "object" for value in kept)
                note = comment(f"{kinds}, and {len(inputs) - len(kept)} more like these")
                first = f"def {self.trace.source.name}({self.write.listed(kept)}, *_):  {note}"
        self.rows.append(Row(first))
        for line in rest:
            if line == _WRITE_BACK or line.startswith(f"{_INDENT}# raised ") or not line.startswith(f"{_INDENT}#"):
                break
            self.rows.append(Row(line))

    def _step(self, step: Step) -> None:
        if step not in self.lines:  # The full source already writes it inside its reader.
            assert isinstance(step, Call) and isinstance(step.result, Value)
            if self.write.call(step)[1]:
                self.write.compound.add(step.result)
            return
        *headings, own_line = (line.strip() for line in self.lines[step])
        self.with_line = next((line for line in headings if line.startswith("with ")), self.with_line)
        if step in self.repeat_of:
            return self._repeat(step)
        self._enter(step)
        for heading in headings:
            if heading.startswith("#"):
                self._add(heading, step.site.scope)
        if isinstance(step, Check):
            self._add(own_line, step.site.scope)
        else:
            self._call(step)

    def _enter(self, step: Step) -> None:
        if step.contexts != self.contexts:
            self.contexts = ()
            if step.contexts:
                self._add(self.with_line, step.site.scope)
            self.contexts = step.contexts

    def _repeat(self, step: Step) -> None:
        repeat = self.repeat_of[step]
        if repeat is self.last_repeat:
            return
        self.last_repeat = repeat
        if step.contexts != self.contexts:
            self.contexts = ()
        made = [value for hidden in repeat.steps for value in hidden.outputs()]
        names = [self.write.text_of.get(value, "") for value in made if value in self.shown]
        names = [name for name in names if name.isidentifier()]
        targets = ", ".join(names if len(names) <= 3 else ["*_", names[-1]])
        self._add(f"{targets and f'{targets} = '}...  {comment(repeat.note)}", repeat.module)

    def _call(self, call: Call) -> None:
        text, is_operator = self._chained(call)
        notes = [describe(value) for value in call.outputs() if value.tensor][:4] + ["eager"] * call.eager
        links = self.links
        self._add(self._targets(call) + text + (f"  {comment(', '.join(notes))}" if notes else ""), call.site.scope)
        if type(call.result) is Value and self.uses[call.result] == 1 and operators.is_pure(call):
            self.links = [*links, _Link(call.result, text, is_operator)]

    def _chained(self, call: Call) -> tuple[str, bool]:
        """The text of `call`, with as many of the lines just above it written inside as fit."""
        best = self._expression(call)
        while self.links and self.links[-1].value in call.inputs():
            value, text, is_operator = self.links[-1]
            name = self.write.text_of[value]
            is_receiver = not best[1] and best[0].startswith((f"{name}.", f"{name}["))
            self.write.text_of[value] = f"({text})" if is_operator and is_receiver else text
            if is_operator and not is_receiver:
                self.write.compound.add(value)
            longer = self._expression(call)
            if len(longer[0]) > _LONGEST_CHAIN:
                break
            best = longer
            del self.links[-1], self.rows[-1]
        return best

    def _expression(self, call: Call) -> tuple[str, bool]:
        args, kwargs = tuple(map(self._abridged, call.args)), self._abridged(_without_defaults(call))
        return self.write.call(dataclasses.replace(call, args=args, kwargs=kwargs))

    def _abridged(self, nest: Any) -> Any:
        """`nest` with `...` for the middle of each long list of things from folded steps."""
        if type(nest) is dict:
            return {key: self._abridged(item) for key, item in nest.items()}
        if type(nest) not in (tuple, list):
            return nest
        items = [self._abridged(item) for item in nest]
        if len(items) > _MOST_LISTED and all(self.folded_values.intersection(values_in(item)) for item in items[1:-1]):
            items[1:-1] = [...]
        return type(nest)(items)

    def _targets(self, call: Call) -> str:
        names = self.trace.source.names
        if type(call.result) is tuple:
            targets = [names.get(value, "_") if value else "_" for value in call.result]
            return f"{', '.join(targets) + ',' * (len(targets) == 1) or '()'} = "
        return f"{names[call.result]} = " if call.result in names else ""

    def _add(self, text: str, module: str) -> None:
        self.links = []
        self.rows.append(Row(_INDENT * (1 + bool(self.contexts)) + text, module))


def _without_defaults(call: Call) -> dict[str, Any]:
    """Torch's Python functions pass on every keyword, whether or not the user gave it."""
    if not call.kwargs or type(call.target) is not types.FunctionType or not operators.name_of(call):
        return call.kwargs
    defaults = {name: parameter.default for name, parameter in inspect.signature(call.target).parameters.items()}
    return {
        name: item
        for name, item in call.kwargs.items()
        if name not in defaults or not runtime.same(item, defaults[name])
    }

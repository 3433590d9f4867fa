"""A trace written for reading only: temporaries are chained, `del`s left out, repeats folded and long lines wrapped.

It is still valid Python, and a value that has a name has the one that it has in the full source.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tracer.trace import Trace, operators, runtime, source
from tracer.trace.expressions import Expression, Expressions
from tracer.trace.ir import Call, Check, Site, Step, Value, values_in
from tracer.trace.source import INDENT, describe, with_note
from tracer.views.guards import brief_guards
from tracer.views.listing import Listing
from tracer.views.repeats import Repeat, repeated_steps
from tracer.views.rows import Row
from tracer.views.wrapping import WIDTH, clipped, wrap, wrap_comment

_MOST_LISTED = 6
_LONGEST_TEXT = 40
_LONGEST_STATEMENT = 180


class Statement(NamedTuple):
    """One statement with its comment, before it is wrapped. Either may be empty."""

    code: str
    note: str = ""
    module: str = ""
    depth: int = 1
    step: Step | None = None

    def rows(self) -> list[Row]:
        indent = INDENT * self.depth
        lines = wrap(indent, self.code, self.note) if self.code else wrap_comment(indent, self.note)
        return [Row(line, self.module) for line in lines]


def brief(trace: Trace) -> Listing:
    header, *body = folded_statements(trace)
    notes = source.history_notes(trace)
    if trace.guards is not None:
        notes += ["guards", *(f"  {line}" for line in brief_guards(trace.guards))]
    comments = [Row(clipped(INDENT + source.comment(note), WIDTH)) for note in notes]
    return Listing(trace.name, "source", [*header.rows(), *comments, *(row for line in body for row in line.rows())])


def folded_statements(trace: Trace) -> list[Statement]:
    """The `def` and the body."""
    return _BriefWriter(trace).write_all()


class _ShortExpressions(Expressions):
    def of(self, nest: Any) -> str:
        if type(nest) in (str, bytes) and len(repr(nest)) > _LONGEST_TEXT:
            kept = next(size for size in range(_LONGEST_TEXT, 0, -1) if len(repr(nest[:size])) < _LONGEST_TEXT)
            text = repr(nest[:kept])
            return f"{text[:-1]}...{text[-1]}"
        return super().of(nest)


class _BriefWriter:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.names = trace, trace.source.names
        self.write = _ShortExpressions(is_for_reading=True)
        self.write.text_of.update(self.names)
        self.lines: list[Statement] = []
        self.temporaries: dict[Value, tuple[Statement, Expression]] = {}  # Lines that their one reader may absorb.
        self.calls_in_scope = Counter(step.site.scope for step in trace.steps)
        self.blocks = source.Blocks(self.write)
        self.has_line = {line.step for line in trace.source.lines}
        self.conditions: dict[Value, Call] = {}  # The calls that are written inside their check.
        self.repeat_of = dict(repeated_steps(trace))
        if trace.failure and trace.failure.step in self.repeat_of:
            del self.repeat_of[trace.failure.step]
        self.last_repeat: Repeat | None = None
        reads = {step: step.inputs() for step in (*trace.steps, *trace.write_back, Call(None, (trace.result,)))}
        self.uses = Counter(itertools.chain(*reads.values(), trace.failure.operands if trace.failure else ()))
        self.made_in = {value: repeat for step, repeat in self.repeat_of.items() for value in step.outputs()}
        self.leaves_its_repeat = {
            value
            for step in reads.keys() - (self.repeat_of.keys() & trace.write_back)
            for value in reads[step]
            if self.made_in.get(value) is not self.repeat_of.get(step)
        }

    def write_all(self) -> list[Statement]:
        trace = self.trace
        self._header()
        for step in trace.steps:
            self._step(step)
        if trace.failure:
            for note in source.failure_notes(trace.failure, self.write):
                self._add("", note)
            self._add("raise")
        else:
            self._finish()
        return list(_with_headings(self.lines))

    def _header(self) -> None:
        """Of the inputs that lie in a long row inside an argument, as in a cache, only the argument is listed."""
        inputs = self.trace.inputs
        if len(inputs) > _MOST_LISTED:
            patterns = [re.sub(r"\d+", "", value.hint) for value in inputs]
            counts = Counter(patterns)
            inputs = [value for value, pattern in zip(inputs, patterns, strict=True) if counts[pattern] == 1]
        listed = [self.names[value] for value in inputs]
        kinds = [describe(value) or "object" for value in inputs]
        if left_out := len(self.trace.inputs) - len(inputs):
            listed.append("*_")
            kinds.append(f"and {left_out} more")
        code, note = f"def {self.trace.source.name}({', '.join(listed)}):", ", ".join(kinds)
        if self.trace.guards is not None and len(with_note(code, note)) > WIDTH:
            note = ""  # The guards tell the same.
        self.lines.append(Statement(code, note, depth=0))

    def _step(self, step: Step) -> None:
        if isinstance(step, Call) and step not in self.has_line:  # The full source writes it inside its reader.
            assert isinstance(step.result, Value)
            self.conditions[step.result] = step
            self.write.inline(step.result, self.write.call(step))
        elif step in self.repeat_of:
            self._repeat(step)
        else:
            for statement in self.blocks.enter(step):
                self._add(statement, module=step.site.scope)
            if isinstance(step, Check):
                self._check(step)
            else:
                self._call(step)

    def _repeat(self, step: Step) -> None:
        repeat = self.repeat_of[step]
        if repeat is self.last_repeat:
            return
        self.last_repeat = repeat
        self.blocks.leave_for(step)
        made = (value for hidden in repeat.steps for value in hidden.outputs())
        names = [self.names[value] for value in made if value in self.leaves_its_repeat and value in self.names]
        targets = ", ".join(names if len(names) <= 3 else ["*_", names[-1]])
        self._add(f"{targets} = ..." if targets else "...", repeat.note, repeat.module)

    def _check(self, check: Check) -> None:
        write, call = self.write, self.conditions.get(check.value)

        def render() -> Expression:
            if type(check.expected) is not bool:
                found = write.call(call).text if call else write.of(check.value)
                return Expression(f"check_equal({found}, {write.of(check.expected)})")
            condition = write.condition(call, check.expected) if call else write.truth_of(check.value, check.expected)
            return Expression(f"check({condition.text})")

        code = self._chained(check, (call or check).inputs(), render, room=WIDTH // 2).text
        note = clipped(source.origin_of(check), max(WIDTH - len(self._indent + code) - len("  # "), _LONGEST_TEXT))
        self._add(code, note, check.site.scope, check)

    def _call(self, call: Call) -> None:
        target, note = source.assignment(call, self.names), source.notes_on(call)
        room = WIDTH - len(with_note(self._indent + target, note))
        expression = self._chained(call, call.inputs(), lambda: self._expression(call), room)
        is_pure, temporaries = operators.is_pure(call), self.temporaries
        self._add(target + expression.text, note, call.site.scope, call)
        if is_pure:  # Nothing is written past a call that might change what it reads.
            self.temporaries = temporaries
            if type(call.result) is Value and self.uses[call.result] == 1 and not call.result.is_named:
                temporaries[call.result] = self.lines[-1], expression

    def _chained(self, reader: Step, reads: list[Value], render: Callable[[], Expression], room: int) -> Expression:
        """What `render` gives, with the temporaries that it reads written inside it.

        Those of the same statement in the source may make it wrap. One from another must be just above, and fit.
        """
        best = render()
        for value in reversed(reads):
            if value not in self.temporaries:
                continue
            line, expression = self.temporaries[value]
            assert line.step is not None
            made, read = line.step.site, reader.site
            is_part = _is_within(made, read) or self._is_one_call_inside(made.scope, read.scope)
            is_near = made.scope == read.scope or self._is_one_call_inside(read.scope, made.scope)
            if is_part or (is_near and line is self.lines[-1]):
                self.write.inline(value, expression)
                longer = render()
                if len(longer.text) <= (_LONGEST_STATEMENT if is_part else room):
                    best = longer
                    del self.lines[next(at for at in range(len(self.lines))[::-1] if self.lines[at] is line)]
                else:
                    self.write.inline(value, Expression(self.names[value]))
        return best

    def _is_one_call_inside(self, inner: str, outer: str) -> bool:
        """A module that makes a single call, as an activation does, needs no section of its own."""
        return bool(outer) and inner.startswith(f"{outer}.") and self.calls_in_scope[inner] == 1

    def _finish(self) -> None:
        self.blocks.close_all()
        calls, result = self.trace.write_back, self.trace.result
        returns_last = bool(calls) and type(result) is Value and result not in self.names
        if len(calls) > returns_last:
            self._add("", "write back")
        for repeat, run in itertools.groupby(calls[: len(calls) - returns_last], self.repeat_of.get):
            if repeat and repeat.period:  # The first round goes on one line, which stands for them all.
                codes = [line.code for line in self.lines[-repeat.period :]]
                del self.lines[-repeat.period :]
                self._add("; ".join(codes), f"and {len(repeat.steps) // repeat.period} more times")
            elif repeat:
                self._repeat(next(run))
            else:
                for call in run:
                    self._add(source.assignment(call, self.names) + self._expression(call).text)
        returned = self._expression(calls[-1]).text if returns_last else self.write.of(self._abridged(result))
        self._add(f"return {returned}")

    def _expression(self, call: Call) -> Expression:
        if call.target is runtime.new_output:
            fields = {name: field for name, field in call.kwargs.items() if field is not None}
            call = Call(call.args[0], (), fields)
        args, kwargs = tuple(map(self._abridged, call.args)), self._abridged(call.kwargs)
        return self.write.call(dataclasses.replace(call, args=args, kwargs=kwargs))

    def _abridged(self, nest: Any) -> Any:
        """`nest` with `...` for the middle of each long list of things from folded steps."""
        if type(nest) is dict:
            return {key: self._abridged(item) for key, item in nest.items()}
        if type(nest) not in (tuple, list):
            return nest
        items = [self._abridged(item) for item in nest]
        if len(items) > _MOST_LISTED and all(self.made_in.keys() & values_in(item) for item in items[1:-1]):
            items[1:-1] = [...]
        return type(nest)(items)

    @property
    def _indent(self) -> str:
        return INDENT * self.blocks.depth

    def _add(self, code: str, note: str = "", module: str = "", step: Step | None = None) -> None:
        self.temporaries = {}
        self.lines.append(Statement(code, note, module, self.blocks.depth, step))


def _is_within(part: Site, whole: Site) -> bool:
    is_same_code = bool(part.file) and (part.scope, part.file) == (whole.scope, whole.file)
    return is_same_code and whole.line <= part.line <= max(whole.line, whole.end_line)


def _with_headings(lines: list[Statement]) -> Iterator[Statement]:
    sections = source.Sections()
    for line in lines:
        if isinstance(line.step, Call) and (heading := sections.heading(line.step.site)):
            yield Statement("", heading, line.module, line.depth)
        elif line.code.endswith("..."):  # What follows a repeat says again where it is.
            sections = source.Sections()
        yield line

"""A trace as Python source: the text that people read is the text that runs."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import re
import sys
import textwrap
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tracer.pretty import format_tensor
from tracer.trace import numbers, operators, runtime
from tracer.trace.checks import Checker
from tracer.trace.expressions import Expressions
from tracer.trace.graph import Failure, Graph
from tracer.trace.ir import Call, Check, Context, Site, Step, Value, calls_in
from tracer.trace.names import shorten_paths

FILE_PREFIX = "<tracer "
INDENT = "    "
SHOWN_GUARDS = 12
_LONGEST_INLINE = 100
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_format_tensor = functools.lru_cache(maxsize=256)(format_tensor)  # A trace has few shapes, each many times.
_file_numbers = itertools.count(1)


class Line(NamedTuple):
    text: str
    step: Step | None = None  # The step that it runs, or that it introduces.
    code: str = ""  # For a call, the text less its indent, its `del` and its comment.


class Source(NamedTuple):
    """The lines of one function, with the globals that it needs."""

    name: str
    lines: list[Line]
    namespace: dict[str, Any]
    names: dict[Value, str]  # A value that is written inside its reader has none.

    @property
    def text(self) -> str:
        return "".join(f"{line.text}\n" for line in self.lines)

    def compile(self) -> Callable[..., Any]:
        return define(self.name, self.text, dict(self.namespace))


def define(name: str, text: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """The function `name` that `text` defines. Tracebacks show its lines for as long as it lives."""
    file = f"{FILE_PREFIX}{name} #{next(_file_numbers)}>"
    exec(compile(text, file, "exec", dont_inherit=True), namespace)
    function = namespace.pop(name)  # Left in its own globals, it would take a collection to free the weights.
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    weakref.finalize(function, linecache.cache.pop, file, None).atexit = False
    return function


def comment(text: str) -> str:
    return "# " + _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], text)


def with_note(code: str, note: str) -> str:
    return f"{code}  {comment(note)}" if note else code


def describe(value: Value) -> str:
    """The dtype and shape of a tensor, the type of a number, or nothing."""
    if value.tensor:
        return _format_tensor(value.tensor.dtype, value.tensor.shown_shape)
    return "" if value.number is None else type(value.number).__name__


def notes_on(call: Call) -> str:
    return ", ".join([describe(value) for value in call.outputs() if value.tensor][:4] + ["eager"] * call.eager)


def name_of_file(file: str) -> str:
    """A notebook's cell is named as in its tracebacks."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_cell = getattr(getattr(shell, "compile", None), "format_code_name", None)
    cell = name_cell(file) if name_cell else None
    return " ".join(cell) if cell else file


def place_of(site: Site) -> str:
    return f"{os.path.basename(name_of_file(site.file))}:{site.line}" if site.file else ""


def origin_of(step: Step) -> str:
    """The line and the expression that a step came from."""
    expression = textwrap.shorten(step.site.expression, _LONGEST_INLINE, placeholder=" ...")
    return f"{place_of(step.site)}: {expression}" if expression else place_of(step.site)


def history_notes(trace: Graph) -> list[str]:
    return [f"after {', '.join(earlier.made_by for earlier in trace.history()[1:])}"] if trace.before else []


def failure_notes(failure: Failure, write: Expressions) -> list[str]:
    first, *rest = failure.error.splitlines()
    operands = [f"{write.of(value)}: {text}" for value, text in failure.operands.items()]
    return [f"raised {first}", *(f"  {line}" for line in (*rest, *operands))]


def assignment(call: Call, names: dict[Value, str]) -> str:
    """What comes before the expression of `call`."""
    if type(call.result) is tuple:
        targets = [names.get(value, "_") if value else "_" for value in call.result]
        return f"{', '.join(targets) + ',' * (len(targets) == 1) or '()'} = "
    return f"{names[call.result]} = " if call.result in names else ""


class Blocks:
    """The `with` statements that are open."""

    def __init__(self, write: Expressions) -> None:
        self._write = write
        self._open: list[tuple[Context, ...]] = []

    @property
    def depth(self) -> int:
        """How many times the next line is indented."""
        return 1 + len(self._open)

    def close_all(self) -> None:
        self._open = []

    def leave_for(self, step: Step) -> list[tuple[Context, ...]]:
        """Closes those that `step` is not in, and gives those that it still needs."""
        count = bool(step.contexts) and step.contexts[0].target is runtime.sharing_casts  # It outlasts the others.
        wanted = [block for block in (step.contexts[:count], step.contexts[count:]) if block]
        if wanted != self._open:
            self._open = wanted[:1] if count and wanted[:1] == self._open[:1] else []
        return wanted[len(self._open) :]

    def enter(self, step: Step) -> Iterator[str]:
        """The statements to write before `step`. Each is open once the next is asked for."""
        write = self._write
        for block in self.leave_for(step):
            yield f"with {', '.join(f'{write.callee(target)}({write.listed(args)})' for target, args in block)}:"
            self._open.append(block)


class Sections:
    """Gives a heading each time that the steps move to another module or file."""

    def __init__(self) -> None:
        self._current: tuple[str, str] | None = None

    def heading(self, site: Site) -> str:
        if not site.file or (site.scope, site.file) == self._current:
            return ""
        self._current = site.scope, site.file
        return f"{site.scope}  {place_of(site)}".lstrip()


def write(trace: Graph) -> Source:
    return _Writer(trace).source()


class _Writer:
    def __init__(self, trace: Graph) -> None:
        self.trace = trace
        self.write = Expressions()
        self.lines: list[Line] = []
        self.checker = Checker()
        self.check, self.check_equal = self.checker.check, self.checker.check_equal
        self.conditions: dict[Value, str] = {}  # For the values that are computed inside their check.
        self.blocks = Blocks(self.write)
        self.sections = Sections()
        self.reads = [step.inputs() for step in trace.steps]
        self.unread = Counter(itertools.chain(*self.reads, trace.outputs()))  # How many reads of each are to come.
        self.uses = self.unread.copy()
        self.source_names = {value.hint for value in self.uses if value.is_named}
        self.made: set[Value] = set()
        self.finished: list[Value] = []
        self.has_effects = bool(trace.write_back) or any(
            call.target is runtime.commit for call in calls_in(trace.steps)
        )
        self.may_raise: set[Value] = set()  # Those that are written inside their reader.

    def source(self) -> Source:
        trace, names = self.trace, self.write.names
        name = names.fresh(trace.name)
        self._name_inputs()
        self._header(name)
        for step, following, reads in itertools.zip_longest(trace.steps, trace.steps[1:], self.reads):
            for value in reads:
                self.unread[value] -= 1
                if not self.unread[value] and value in self.made:
                    self.finished.append(value)
            if isinstance(step, Check):
                self._check(step)
            elif not self._inline(step, following):
                self._call(step)
        if trace.failure:
            for note in failure_notes(trace.failure, self.write):
                self._add(comment(note), None)
            self._add("raise", None)
        else:
            self._finish()
        named = {value: text for value, text in self.write.text_of.items() if value not in self.write.looseness}
        return Source(name, self.lines, self.write.namespace(), named)

    def _name_inputs(self) -> None:
        trace, names = self.trace, self.write.names
        state = [value for value in trace.state if value in self.uses]
        short = shorten_paths(value.hint for value in (*trace.inputs, *state))
        for value in (*trace.inputs, *state):
            self.write.text_of[value] = names.fresh(short[value.hint])
        names.bound.update((self.write.text_of[value], trace.state[value]) for value in state)

    def _header(self, name: str) -> None:
        trace = self.trace
        kinds = ", ".join(describe(value) or "object" for value in trace.inputs)
        self.lines.append(Line(with_note(f"def {name}({self.write.listed(trace.inputs)}):", kinds)))
        notes = history_notes(trace)
        if trace.guards is not None:
            notes += ["guards", *(f"  {line}" for line in trace.guards.summary(SHOWN_GUARDS))]
        self.lines += [Line(INDENT + comment(note)) for note in notes]

    def _inline(self, call: Call, following: Step | None) -> bool:
        """Keep the text of a call for its one reader, if that changes nothing but the look."""
        value = call.result
        if type(value) is not Value or value.tensor or self.uses[value] != 1 or call.caller:
            return False
        if type(following) is Check and following.value is value and following.contexts == call.contexts:
            is_condition = type(following.expected) is bool
            expression = self.write.condition(call, following.expected) if is_condition else self.write.call(call)
            self.conditions[value] = expression.text
        elif operators.is_arithmetic(call) and value.number is not None and self.made.isdisjoint(call.inputs()):
            expression = self.write.call(call)
            if len(expression.text) > _LONGEST_INLINE:
                return False
            if self.has_effects and not (numbers.cannot_raise(call) and self.may_raise.isdisjoint(call.inputs())):
                if following is None or value not in following.inputs():  # Its error would come after an effect.
                    return False
                self.may_raise.add(value)
        else:
            return False
        self.write.inline(value, expression)
        return True

    def _call(self, call: Call) -> None:
        self._enter(call)
        if heading := self.sections.heading(call.site):
            self._add(comment(heading), call)
        text = self.write.call(Call(call.caller, (call.target, *call.args), call.kwargs) if call.caller else call).text
        for value in call.outputs():
            is_unread = value not in self.uses
            if is_unread and not (value is call.result and value.tensor and not call.writes):
                continue
            yields_its_name = value.hint in self.source_names and not value.is_named and not call.writes
            self.write.text_of[value] = self.write.names.fresh(
                f"{value.hint}_result" if yields_its_name else value.hint
            )
            if is_unread:
                self.finished.append(value)
            elif value.number is None:
                self.made.add(value)
        text = code = assignment(call, self.write.text_of) + text
        if self.finished:
            text += f"; del {self.write.listed(self.finished)}"
            self.finished = []
        self._add(with_note(text, notes_on(call)), call, code)

    def _check(self, check: Check) -> None:
        self._enter(check)
        bind = self.write.names.bind
        if type(check.expected) is bool:
            condition = self.conditions.get(check.value) or self.write.truth_of(check.value, check.expected).text
            text = f"{bind(self.check, 'check')}({condition})"
        else:
            text = f"{bind(self.check_equal, 'check_equal')}({self.write.listed((check.value, check.expected))})"
        self._add(with_note(text, origin_of(check)), check)
        self.checker.by_line[len(self.lines)] = check

    def _enter(self, step: Step) -> None:
        for statement in self.blocks.enter(step):
            self._add(statement, step)

    def _finish(self) -> None:
        self.blocks.close_all()
        calls, result = self.trace.write_back, self.trace.result
        returns_last = bool(calls) and calls[-1].result is result and type(result) is Value
        if len(calls) > returns_last:
            self._add(comment("write back"), None)
        for call in calls[: len(calls) - returns_last]:
            text = self.write.call(call).text
            for value in call.outputs():
                self.write.text_of[value] = self.write.names.fresh(value.hint)
            self._add(assignment(call, self.write.text_of) + text, None)
        self._add(f"return {self.write.call(calls[-1]).text if returns_last else self.write.of(result)}", None)

    def _add(self, text: str, step: Step | None, code: str = "") -> None:
        self.lines.append(Line(INDENT * self.blocks.depth + text, step, code))

"""A trace as Python source: the text that people read is the text that runs."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from tracer.pretty import format_tensor
from tracer.trace import operators, runtime
from tracer.trace.expressions import Expressions
from tracer.trace.graph import Failure, Graph
from tracer.trace.ir import Call, Check, Context, Step, Value, values_in
from tracer.trace.names import shorten_paths

FILE_PREFIX = "<tracer "
_INDENT = "    "
_SHOWN_GUARDS = 12
_LONGEST_INLINE = 100
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_file_numbers = itertools.count(1)


class Line(NamedTuple):
    text: str
    step: Step | None = None  # The step that it runs, or that it introduces.


class Source(NamedTuple):
    """The lines of one function, with the globals that it needs."""

    name: str
    lines: list[Line]
    namespace: dict[str, Any]
    names: dict[Value, str]
    checks: list[Check]  # By the number that `Miss` carries.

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


def describe(value: Value) -> str:
    """The dtype and shape of a tensor, the type of a number, or nothing."""
    if value.tensor:
        return format_tensor(value.tensor.dtype, value.tensor.shown_shape)
    return "" if value.number is None else type(value.number).__name__


def write(trace: Graph) -> Source:
    return _Writer(trace).source()


class _Writer:
    def __init__(self, trace: Graph) -> None:
        self.trace = trace
        self.write = Expressions()
        self.lines: list[Line] = []
        self.checks: list[Check] = []
        self.contexts: tuple[Context, ...] = ()
        self.place: tuple[str, str] | None = None
        self.reads = [step.inputs() for step in trace.steps]
        self.unread = Counter(itertools.chain(*self.reads, trace.outputs()))  # How many reads of each are to come.
        self.uses = self.unread.copy()
        self.made: set[Value] = set()
        self.finished: list[Value] = []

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
            self._fail(trace.failure)
        else:
            self._finish()
        return Source(name, self.lines, self.write.namespace(), self.write.text_of, self.checks)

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
        self.lines.append(Line(f"def {name}({self.write.listed(trace.inputs)}):" + (kinds and f"  {comment(kinds)}")))
        notes = [f"after {', '.join(earlier.made_by for earlier in trace.history()[1:])}"] if trace.before else []
        if trace.guards is not None:
            notes += ["guards", *(f"  {line}" for line in trace.guards.summary(_SHOWN_GUARDS))]
        self.lines += [Line(_INDENT + comment(note)) for note in notes]

    def _inline(self, call: Call, following: Step | None) -> bool:
        """Keep the text of a call for its one reader, if that changes nothing but the look."""
        value = call.result
        if type(value) is not Value or value.tensor or self.uses[value] != 1:
            return False
        feeds_check = type(following) is Check and following.value is value and following.contexts == call.contexts
        if not feeds_check and not (operators.is_arithmetic(call) and value.number is not None):
            return False
        is_truth = feeds_check and operators.name_of(call) == "__bool__"  # The `if` asks for that itself.
        text, compound = (self.write.of(call.args[0]), False) if is_truth else self.write.call(call)
        if len(text) > _LONGEST_INLINE and not feeds_check:
            return False
        self.write.text_of[value] = text
        if compound:
            self.write.compound.add(value)
        return True

    def _call(self, call: Call) -> None:
        self._enter(call)
        text = self.write.call(call)[0]
        made = [value for value in call.outputs() if value in self.uses]
        for value in made:
            self.write.text_of[value] = self.write.names.fresh(value.hint)
        self.made.update(value for value in made if value.number is None)
        if type(call.result) is tuple:
            targets = [self.write.text_of.get(value, "_") if value else "_" for value in call.result]
            text = f"{', '.join(targets) + ',' * (len(targets) == 1) or '()'} = {text}"
        elif made:
            text = f"{self.write.text_of[made[0]]} = {text}"
        if self.finished:
            text += f"; del {self.write.listed(self.finished)}"
            self.finished = []
        notes = [describe(value) for value in call.outputs() if value.tensor][:4] + ["eager"] * call.eager
        self._add(text + (f"  {comment(', '.join(notes))}" if notes else ""), call)

    def _check(self, check: Check) -> None:
        self._enter(check)
        expected, miss = check.expected, self.write.callee(runtime.Miss)
        found = self.write.operand(check.value)
        if type(expected) is bool:
            text = self.write.of(check.value)
            condition, found = f"not {found}" if expected else text, repr(not expected)
        else:
            if not found.isidentifier():
                name = self.write.names.fresh("found")
                subject, found = f"({name} := {found})", name
            else:
                subject = found
            if type(expected) in (int, str):
                condition = f"{subject} != {self.write.of(expected)}"
            else:
                condition = f"not {self.write.callee(runtime.same)}({subject}, {self.write.of(expected)})"
        checks = self.write.names.bind(self.checks, "checks")
        self._add(f"if {condition}: raise {miss}({checks}[{len(self.checks)}], {found})", check)
        self.checks.append(check)

    def _enter(self, step: Step) -> None:
        """Open the `with` block and the section that `step` belongs in."""
        if step.contexts != self.contexts:
            self.contexts = ()
            if step.contexts:
                entered = (f"{self.write.callee(target)}({self.write.listed(args)})" for target, args in step.contexts)
                self._add(f"with {', '.join(entered)}:", step)
            self.contexts = step.contexts
        site = step.site
        if site.file and (site.scope, site.file) != self.place:
            self.place = site.scope, site.file
            self._add(comment(f"{site.scope}  {os.path.basename(site.file)}:{site.line}".lstrip()), step)

    def _fail(self, failure: Failure) -> None:
        first, *rest = failure.error.splitlines()
        operands = [f"{self.write.of(value)}: {text}" for value, text in failure.operands.items()]
        for note in (f"raised {first}", *(f"  {line}" for line in (*rest, *operands))):
            self._add(comment(note), None)
        self._add("raise", None)

    def _finish(self) -> None:
        self.contexts = ()
        calls, result = self.trace.write_back, self.trace.result
        returns_last = bool(calls) and calls[-1].result is result and type(result) is Value
        if len(calls) > returns_last:
            self._add(comment("write back"), None)
        for call in calls[: len(calls) - returns_last]:
            text = self.write.call(call)[0]
            for value in values_in(call.result):
                self.write.text_of[value] = self.write.names.fresh(value.hint)
                text = f"{self.write.text_of[value]} = {text}"
            self._add(text, None)
        self._add(f"return {self.write.call(calls[-1])[0] if returns_last else self.write.of(result)}", None)

    def _add(self, text: str, step: Step | None) -> None:
        self.lines.append(Line(_INDENT * (1 + bool(self.contexts)) + text, step))

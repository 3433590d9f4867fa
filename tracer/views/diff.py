"""What differs between two traces, apart from how their values are numbered and the shapes that follow from inputs."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence

from tracer.trace import Trace
from tracer.trace.ir import Call
from tracer.trace.source import INDENT
from tracer.views.brief import Statement, folded_statements
from tracer.views.guards import guard_lines
from tracer.views.listing import Listing
from tracer.views.rows import counted

_CONTEXT = 2
_MOST_GUARDS = 10
_WORD = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?<![.\w])\w+(?![\w=]))""")


def diff(old: Trace, new: Trace, *, fold: bool) -> Listing:
    steps: list[str] = []
    if _code_of(old) != _code_of(new):
        steps = list(_hunks(_Text(old, fold), _Text(new, fold)))
        if fold and not steps:  # The difference may lie in what was folded away.
            steps = list(_hunks(_Text(old, False), _Text(new, False)))
    changes = [*_guard_changes(guard_lines(old), guard_lines(new)), *steps]
    lines = [f"--- {_title(old)}", f"+++ {_title(new)}", *changes] if changes else ["The traces are the same."]
    return Listing.of_text(f"Changes in {new.name}", "diff", lines)


def _code_of(trace: Trace) -> list[str]:
    return [line.text for line in trace.source.lines if line.step or not line.text.lstrip().startswith("#")]


def _title(trace: Trace) -> str:
    return f"{trace.name}: {counted(len(trace.steps), 'step')}, from {trace.made_by}"


def _guard_changes(old: list[str], new: list[str]) -> Iterator[str]:
    in_both = set(old) & set(new)
    if len(in_both) == len({*old, *new}):
        return
    yield "@@ guards"
    paths_in_both = {line.partition(": ")[0] for line in old} & {line.partition(": ")[0] for line in new}
    for sign, lines in (("-", old), ("+", new)):
        changed = [line for line in lines if line not in in_both]
        changed.sort(key=lambda line: ": " in line and line.partition(": ")[0] not in paths_in_both)
        yield from (f"{sign}    {line}" for line in changed[:_MOST_GUARDS])
        if len(changed) > _MOST_GUARDS:
            yield f"{sign}    and {len(changed) - _MOST_GUARDS:,} more"


def _whole_statements(trace: Trace) -> list[Statement]:
    """The lines of the source, less its guards, its `del`s and the shapes of its results."""
    statements = []
    for text, step, call in trace.source.lines:
        code, _, note = (call, "", "") if call else text.partition("  # ")
        if step or code.strip():
            depth = (len(text) - len(text.lstrip())) // len(INDENT)
            statements.append(Statement(code.strip(), note, step.site.scope if step else "", depth, step))
    return statements


class _Text:
    """The statements of a trace, and the same with its own names for values taken out."""

    def __init__(self, trace: Trace, fold: bool) -> None:
        self.statements = folded_statements(trace) if fold else _whole_statements(trace)
        outside = {*trace.inputs, *trace.state}
        made = {name for value, name in trace.source.names.items() if value not in outside}
        self.names: list[list[str]] = []
        self.keys: list[tuple[str, int, str]] = []
        for code, note, _, depth, step in self.statements:
            parts = _WORD.split(code)
            self.names.append([part for part in parts if part in made])
            masked = "".join(["_" if part in made else part for part in parts])
            self.keys.append((masked, depth, "" if code and isinstance(step, Call) else note))


def _aligned(old: _Text, new: _Text) -> Iterator[tuple[str, Statement]]:
    """Each statement of both, with its sign."""
    renamed: dict[str, str] = {}
    for was, now in _pairs(old, new):
        if was is not None and now is not None:
            pairs = zip(old.names[was], new.names[now], strict=False)
            # Lines that look alike still differ if they read values that do not correspond.
            if not [before for before, after in pairs if renamed.setdefault(before, after) != after]:
                yield " ", new.statements[now]
                continue
        if was is not None:
            yield "-", old.statements[was]
        if now is not None:
            yield "+", new.statements[now]


def _pairs(old: _Text, new: _Text) -> Iterator[tuple[int | None, int | None]]:
    """The places of the statements that match, and None beside each of the rest.

    Modules are matched first, and then the lines in each. A stack of like layers would otherwise take quadratic time.
    """
    (old_modules, old_starts), (new_modules, new_starts) = _sections(old), _sections(new)
    for is_equal, before, after in _blocks(old_modules, new_modules):
        groups = [(range(a, a + 1), range(b, b + 1)) for a, b in zip(before, after, strict=False)]
        for first, second in groups if is_equal else [(before, after)]:
            was = range(old_starts[first.start], old_starts[first.stop])
            now = range(new_starts[second.start], new_starts[second.stop])
            for same, left, right in _blocks([old.keys[at] for at in was], [new.keys[at] for at in now]):
                removed, added = was[left.start : left.stop], now[right.start : right.stop]
                if same:
                    yield from zip(removed, added, strict=True)
                else:
                    yield from ((place, None) for place in removed)
                    yield from ((None, place) for place in added)


def _sections(text: _Text) -> tuple[list[str], list[int]]:
    """The module of each run of statements, and where each run starts and the last ends."""
    runs = [(module, len(list(run))) for module, run in itertools.groupby(line.module for line in text.statements)]
    return [module for module, _ in runs], [0, *itertools.accumulate(length for _, length in runs)]


def _blocks(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[tuple[bool, range, range]]:
    """Both sequences cut into stretches that are equal, and stretches that are not."""
    if old == new:
        return [(True, range(len(old)), range(len(new)))]
    opcodes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [(tag == "equal", range(*bounds[:2]), range(*bounds[2:])) for tag, *bounds in opcodes]


def _hunks(old: _Text, new: _Text) -> Iterator[str]:
    lines = list(_aligned(old, new))
    changed = [index for index, (sign, _) in enumerate(lines) if sign != " "]
    shown = {near for index in changed for near in range(index - _CONTEXT, index + _CONTEXT + 1)}
    for index, (sign, statement) in enumerate(lines):
        if index in shown:
            if index == 0 or index - 1 not in shown:
                yield f"@@ {statement.module}".rstrip()
            yield from (sign + row.text for row in statement.rows())

"""What differs between two traces, apart from how their values are numbered and the shapes that follow from inputs."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator

from tracer.trace import Trace
from tracer.trace.ir import Call
from tracer.views.brief import Statement, statements
from tracer.views.guards import guard_lines
from tracer.views.listing import Listing
from tracer.views.rows import counted

_CONTEXT = 2
_MOST_GUARDS = 10
_WORD = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?<![.\w])\w+(?![\w=]))""")


def diff(old: Trace, new: Trace, *, fold: bool) -> Listing:
    steps = list(_hunks(_Text(old, fold), _Text(new, fold)))
    if fold and not steps:  # The difference may lie in what was folded away.
        steps = list(_hunks(_Text(old, False), _Text(new, False)))
    changes = [*_guard_changes(guard_lines(old), guard_lines(new)), *steps]
    lines = [f"--- {_title(old)}", f"+++ {_title(new)}", *changes] if changes else ["The traces are the same."]
    return Listing.of_text(f"Changes in {new.name}", "diff", lines)


def _title(trace: Trace) -> str:
    return f"{trace.name}: {counted(len(trace.steps), 'step')}, from {trace.made_by}"


def _guard_changes(old: list[str], new: list[str]) -> Iterator[str]:
    in_both = set(old) & set(new)
    paths_in_both = {line.partition(": ")[0] for line in old} & {line.partition(": ")[0] for line in new}
    if len(in_both) < len({*old, *new}):
        yield "@@ guards"
    for sign, lines in (("-", old), ("+", new)):
        changed = [line for line in lines if line not in in_both]
        changed.sort(key=lambda line: ": " in line and line.partition(": ")[0] not in paths_in_both)
        yield from (f"{sign}    {line}" for line in changed[:_MOST_GUARDS])
        if len(changed) > _MOST_GUARDS:
            yield f"{sign}    and {len(changed) - _MOST_GUARDS:,} more"


class _Text:
    """The statements of a trace, and the same with its own names for values taken out."""

    def __init__(self, trace: Trace, fold: bool) -> None:
        self.statements = statements(trace, fold=fold)
        names = trace.source.names
        made = {names.get(value) for step in (*trace.steps, *trace.write_back) for value in step.outputs()}
        self.names: list[list[str]] = []
        self.keys: list[tuple[str, ...]] = []
        for code, note, _, depth, step in self.statements:
            parts = _WORD.split(code)
            self.names.append([part for part in parts if part in made])
            shape_free = "" if isinstance(step, Call) else note
            self.keys.append((str(depth), shape_free, *("_" if part in made else part for part in parts)))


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
    """The places of the statements that match, and None beside each of the rest."""
    # Keyed by module too, a line matches few others. Otherwise a stack of like layers takes quadratic time.
    keys = [[(line.module, key) for line, key in zip(text.statements, text.keys, strict=True)] for text in (old, new)]
    for tag, *bounds in difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes():
        was, now = range(*bounds[:2]), range(*bounds[2:])
        if tag == "equal":
            yield from zip(was, now, strict=True)
        else:
            yield from ((place, None) for place in was)
            yield from ((None, place) for place in now)


def _hunks(old: _Text, new: _Text) -> Iterator[str]:
    lines = list(_aligned(old, new))
    changed = [index for index, (sign, _) in enumerate(lines) if sign != " "]
    shown = {near for index in changed for near in range(index - _CONTEXT, index + _CONTEXT + 1)}
    for index, (sign, statement) in enumerate(lines):
        if index in shown:
            if index == 0 or index - 1 not in shown:
                yield f"@@ {statement.module}".rstrip()
            yield from (sign + row.text for row in statement.rows())

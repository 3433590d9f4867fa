"""What differs between two traces, apart from how their values are numbered and the shapes that follow from inputs."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator

from tracer.trace import Trace
from tracer.views.brief import brief
from tracer.views.listing import Listing
from tracer.views.rows import counted
from tracer.views.whole import guard_lines

_CONTEXT = 2
_MOST_GUARDS = 10
_SHAPES = re.compile(r"  # (?:\w+\[[^\]'\"]*\](?:, )?)+$")
_WORD = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|#.*|checks\[\d+\]|(?<![.\w])\w+(?![\w=])""")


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
    """The lines of a trace, and the same with its own names for values taken out."""

    def __init__(self, trace: Trace, fold: bool) -> None:
        header, *body = brief(trace, fold=fold).rows
        notes = {line.text for line in trace.source.lines if line.step is None and line.text.lstrip().startswith("#")}
        self.rows = [header, *(row for row in body if row.text not in notes)]
        made = {trace.source.names.get(value) for step in trace.steps + [*trace.write_back] for value in step.outputs()}
        self.names = [[word for word in _WORD.findall(row.text) if word in made] for row in self.rows]

        def mask(word: re.Match[str]) -> str:
            return "_" if word[0] in made or word[0].startswith("checks[") else word[0]

        texts = [header.text, *(_SHAPES.sub("", row.text) for row in self.rows[1:])]
        self.keys = [_WORD.sub(mask, text) for text in texts]


def _aligned(old: _Text, new: _Text) -> Iterator[tuple[str, str, str]]:
    """Each line of both, with its sign and its module."""
    renamed: dict[str, str] = {}
    matcher = difflib.SequenceMatcher(None, old.keys, new.keys, autojunk=False)
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if tag != "equal":
            yield from (("-", row.text, row.module) for row in old.rows[old_start:old_end])
            yield from (("+", row.text, row.module) for row in new.rows[new_start:new_end])
            continue
        for was, now in zip(range(old_start, old_end), range(new_start, new_end), strict=True):
            pairs = zip(old.names[was], new.names[now], strict=False)
            # Lines that look alike still differ if they read values that do not correspond.
            if not [before for before, after in pairs if renamed.setdefault(before, after) != after]:
                yield " ", new.rows[now].text, new.rows[now].module
            else:
                yield "-", old.rows[was].text, old.rows[was].module
                yield "+", new.rows[now].text, new.rows[now].module


def _hunks(old: _Text, new: _Text) -> Iterator[str]:
    lines = list(_aligned(old, new))
    changed = [index for index, (sign, _, _) in enumerate(lines) if sign != " "]
    shown = {near for index in changed for near in range(index - _CONTEXT, index + _CONTEXT + 1)}
    for index, (sign, text, module) in enumerate(lines):
        if index in shown:
            if index == 0 or index - 1 not in shown:
                yield f"@@ {module}".rstrip()
            yield sign + text

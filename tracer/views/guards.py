"""The guards of a trace, in full and in brief."""

from __future__ import annotations

import re
import sys

from tracer.trace import Trace
from tracer.trace.graph import Guards
from tracer.trace.source import SHOWN_GUARDS
from tracer.views.listing import Listing
from tracer.views.rows import counted

_MOST_FOR_AN_ARGUMENT = 6
_ON_A_TENSOR = re.compile(r": \w+\[")


def guard_lines(trace: Trace) -> list[str]:
    return [] if trace.guards is None else list(trace.guards.lines())


def guard_listing(trace: Trace, containing: str) -> Listing:
    lines = guard_lines(trace)
    found = [f"  {line}" for line in lines if containing in line]
    title = f"{counted(len(lines), 'guard')} of {trace.name}"
    if containing:
        title += f", {len(found):,} with {containing!r}"
    return Listing.of_text(title, "report", [title, *found])


def brief_guards(guards: Guards) -> list[str]:
    """The summary, with one line for each argument that has many parts, such as a cache."""
    by_argument: dict[str, list[str]] = {}
    for line in guards.summary(sys.maxsize):
        path = re.sub(r"^(?:\w+\()+", "", line)  # As in `len(cache.layers)`.
        by_argument.setdefault(re.split(r"[.\[:)]", path, maxsplit=1)[0], []).append(line)
    lines = []
    for argument, group in by_argument.items():
        lines += group if len(group) <= _MOST_FOR_AN_ARGUMENT else [_in_one_line(argument, group)]
    if len(lines) > SHOWN_GUARDS + 2:
        lines[SHOWN_GUARDS:-1] = [f"and {len(lines) - SHOWN_GUARDS - 1} more"]
    return lines


def _in_one_line(argument: str, lines: list[str]) -> str:
    tensors = [line for line in lines if _ON_A_TENSOR.search(line)]
    kind = lines[0].partition(" with ")[0] if lines[0].startswith(f"{argument}:") else f"{argument}:"
    count = counted(len(tensors), "tensor") if tensors else counted(len(lines) - 1, "part")
    return f"{kind} with {count}, such as {(tensors or lines[1:])[0].removeprefix(argument)}"

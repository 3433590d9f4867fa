"""Keeping lines of Python within a width."""

from __future__ import annotations

import re
import textwrap
from typing import NamedTuple

from tracer.trace.source import INDENT, comment, with_note

WIDTH = 120
_LONGEST_NOTE = 72
_CONTINUED = " \\"
_OPENING, _CLOSING = set("([{"), set(")]}")
_TOKEN = re.compile(r"""b?'(?:\\.|[^'\\])*'|b?"(?:\\.|[^"\\])*"|[][(){} ]|[^][(){} '"]+""")


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def wrap(indent: str, code: str, note: str = "") -> list[str]:
    """The lines of one statement and its comment. They hang deeper than a block's body would."""
    line = indent + with_note(code, note)
    if len(line) <= WIDTH:
        return [line]
    hanging = indent + INDENT * (2 if code.endswith(":") else 1)
    if len(indent + code) <= WIDTH:
        return [indent + code, clipped(hanging + comment(note), WIDTH)]
    ending = clipped(with_note("", note), _LONGEST_NOTE)
    breaks, lines, start = _breaks(code), [], 0
    last_line_starts = len(hanging + code + ending) - WIDTH  # At the earliest.
    while len(indent + code[start:] + ending) > WIDTH:
        fitting = [place for place in breaks if start < place.at <= start + WIDTH - len(indent + _CONTINUED)]
        if not fitting:
            ending = ""
            break
        before_arguments = [place for place in fitting if place.depth == 1 and code[place.at - 1] == "("]
        if before_arguments and before_arguments[-1].at >= last_line_starts:
            end = before_arguments[-1]
        else:
            late = [place for place in fitting if 2 * (place.at - start) >= fitting[-1].at - start]
            end = min(reversed(late), key=lambda place: (not place.depth, place.depth, code[place.at - 2] != ","))
        lines.append(indent + code[start : end.at].rstrip() + ("" if end.depth else _CONTINUED))
        indent, start = hanging, end.at
    return [*lines, indent + code[start:] + ending]


def wrap_comment(indent: str, text: str) -> list[str]:
    text = comment(text).removeprefix("# ")
    return textwrap.wrap(text, WIDTH, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}#     ") or [indent]


class _Break(NamedTuple):
    """A place at which a new line may start, inside this many brackets."""

    at: int
    depth: int


def _breaks(code: str) -> list[_Break]:
    breaks, depth = [], 0
    for token in _TOKEN.finditer(code):
        text, at = token[0], token.end()
        depth += (text in _OPENING) - (text in _CLOSING)
        if text == " " or (text in _OPENING and code[at : at + 1] not in _CLOSING):
            breaks.append(_Break(at, depth))
    return breaks

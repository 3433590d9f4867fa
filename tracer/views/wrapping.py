"""Keeping lines of Python within a width."""

from __future__ import annotations

import re
import textwrap

from tracer.trace.source import INDENT, comment, with_note

WIDTH = 120
_LONGEST_NOTE = 72
_TOKEN = re.compile(r"""b?'(?:\\.|[^'\\])*'|b?"(?:\\.|[^"\\])*"|[][(){} ]|[^][(){} '"]+""")


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def wrap(indent: str, code: str, note: str = "") -> list[str]:
    """The lines of one statement and its comment. They hang deeper than a block's body would."""
    line = indent + with_note(code, note)
    if len(line) <= WIDTH:
        return [line]
    ending = clipped(with_note("", note), max(_LONGEST_NOTE, WIDTH - len(indent + code)))
    breaks, lines, start = _breaks(code), [], 0
    hanging = indent + INDENT * (2 if code.endswith(":") else 1)
    while len(indent) + len(code) - start + len(ending) > WIDTH:
        fitting = [at for at in breaks if start < at <= start + WIDTH - len(indent) - 2]
        if not fitting:
            ending = ""
            break
        late = [at for at in fitting if 2 * (at - start) >= fitting[-1] - start]
        end = min(reversed(late), key=lambda at: breaks[at][0])
        lines.append(indent + code[start:end].rstrip() + breaks[end][1])
        indent, start = hanging, end
    return [*lines, indent + code[start:] + ending]


def wrap_comment(indent: str, text: str) -> list[str]:
    text = comment(text).removeprefix("# ")
    return textwrap.wrap(text, WIDTH, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}#     ") or [indent]


def _breaks(code: str) -> dict[int, tuple[int, str]]:
    """Where a line may end, each with how poor a place it is, and what the line then needs at its end."""
    breaks, depth = {}, 0
    for token in _TOKEN.finditer(code):
        text, at = token[0], token.end()
        if text in "([{":
            depth += 1
            if code[at] not in ")]}":
                breaks[at] = 2 * depth + 1, ""
        elif text in ")]}":
            depth -= 1
        elif text == " ":
            breaks[at] = (2 * depth + (code[at - 2] != ","), "") if depth else (len(code), " \\")
    return breaks

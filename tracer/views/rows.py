"""Lines of text, with what is needed to highlight and fold them."""

from __future__ import annotations

from typing import Literal, NamedTuple

Language = Literal["source", "diff", "report", "table"]


class Row(NamedTuple):
    text: str
    module: str = ""  # The dotted path of the section that it folds with.
    is_repeat: bool = False  # A section of nothing but repeats starts closed.


class Point(NamedTuple):
    label: str
    height: float  # From zero to infinity.
    is_marked: bool


class Plot(NamedTuple):
    """One figure for each tensor along a trace. Only HTML shows it."""

    title: str
    points: list[Point]
    infinite: str  # What an infinite height stands for.


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that it stays on one line and cannot steer a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

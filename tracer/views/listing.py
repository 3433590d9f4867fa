"""Lines of text with what is needed to highlight and fold them. Every view comes down to one of these."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

from tracer.views.viewable import Viewable

Language = Literal["source", "diff", "report", "table"]


class Row(NamedTuple):
    text: str
    module: str = ""  # The dotted path of the section that it folds with.
    is_repeat: bool = False  # A section of nothing but repeats starts closed.


@dataclasses.dataclass(frozen=True, repr=False)
class Listing(Viewable):
    """Text to read. `str()` gives it plain, `show()` in colour, and a notebook shows it as HTML."""

    title: str
    language: Language
    rows: list[Row]

    @classmethod
    def of_text(cls, title: str, language: Language, lines: list[str]) -> Listing:
        return cls(title, language, [Row(printable(line)) for line in lines])

    def listing(self) -> Listing:
        return self


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that it stays on one line and cannot steer a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

"""Listings in a terminal."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import IO

from rich.console import Console
from rich.segment import Segment
from rich.style import Style

from tracer.views.highlight import painted
from tracer.views.rows import Language, Row


def console(file: IO[str] | None = None) -> Console:
    """A console that takes text as text. Under NO_COLOR it writes no bold either, as rich otherwise would."""
    colours = None if os.environ.get("NO_COLOR") else "auto"
    in_notebook = None if file is None else False
    return Console(
        file=file,
        color_system=colours,  # type: ignore[arg-type]
        force_jupyter=in_notebook,
        markup=False,
        emoji=False,
        highlight=False,
    )


def segments(rows: list[Row], language: Language) -> Iterator[Segment]:
    for row in rows:
        for paint, text in painted(row.text, language):
            yield Segment(text, paint and Style.parse(paint.terminal))
        yield Segment.line()

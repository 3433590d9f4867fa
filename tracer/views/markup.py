"""Listings as HTML. Sections fold through `<details>`, and colours follow the page, so nothing else is needed."""

from __future__ import annotations

import itertools
import os
from html import escape

from tracer.trace.source import INDENT, comment
from tracer.views.highlight import PAINTS, painted
from tracer.views.plot import svg
from tracer.views.rows import Language, Plot, Row, counted

_DEEPEST = 32
_STYLE = "".join(
    [
        ".tracer{font:13px/1.5 ui-monospace,Menlo,Consolas,monospace;overflow-x:auto;text-align:left}",
        "div.tracer.tracer pre{font:inherit;color:inherit;background:none;border:0;margin:0;padding:0;",
        "white-space:pre;overflow:visible}",
        ".tracer>details{margin-left:4ch}",
        ".tracer summary{cursor:pointer;display:list-item;white-space:pre}",
        ".tracer details>div{margin-left:.5ch;padding-left:1.5ch;",
        "border-left:1px solid color-mix(in srgb,currentColor 22%,transparent)}",
        ".tracer details[open]>summary>small{display:none}",
        ".tracer svg{display:block;width:100%;min-width:560px;max-width:880px;margin:.8em 0;font-size:12px}",
        ".tracer small{font:inherit;opacity:.68}",
        *(f".tracer .tr-{paint.name}{{{paint.css}}}" for paint in PAINTS.values()),
    ]
)


def page(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
        f'<meta name="viewport" content="width=device-width"><title>{escape(title)}</title></head>\n'
        f'<body style="margin:1.5em">{body}</body></html>\n'
    )


def fragment(rows: list[Row], language: Language, plot: Plot | None) -> str:
    """A plot takes the place of the first empty row."""
    if plot:
        gap = rows.index(Row(""))
        body = _sections(rows[:gap], language, 0) + svg(plot) + _sections(rows[gap + 1 :], language, 0)
    else:
        body = _sections(rows, language, 0)
    return f'<style>{_STYLE}</style><div class="tracer">{body}</div>'


def _sections(rows: list[Row], language: Language, depth: int) -> str:
    """Rows whose paths agree in their first `depth` parts, with a section for each path that goes on."""
    parts = []
    for below, run in itertools.groupby(rows, lambda row: _path(row)[depth : depth + 1]):
        group = list(run)
        if below:
            parts.append(_section(group, language))
        else:
            lines = (_line(row.text.removeprefix(INDENT) if depth else row.text, language) for row in group)
            parts.append("<pre>" + "\n".join(lines) + "</pre>")
    return "".join(parts)


def _section(rows: list[Row], language: Language) -> str:
    path = os.path.commonprefix([_path(row) for row in rows])
    title = comment(".".join(path))
    if rows[0].text.startswith(f"{INDENT}{title} "):  # Its own heading, which also tells the file and line.
        title, rows = rows[0].text.lstrip(), rows[1:]
    state = "" if all(row.is_repeat for row in rows) else " open"
    summary = f"<summary>{_line(title, language)}<small>  {counted(len(rows), 'line')}</small></summary>"
    return f"<details{state}>{summary}<div>{_sections(rows, language, len(path))}</div></details>"


def _path(row: Row) -> list[str]:
    return row.module.split(".")[:_DEEPEST] if row.module else []


def _line(text: str, language: Language) -> str:
    return "".join(
        f'<span class="tr-{paint.name}">{escape(part)}</span>' if paint else escape(part)
        for paint, part in painted(text, language)
    )

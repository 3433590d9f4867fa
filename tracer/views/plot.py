"""A plot along a trace, as SVG that takes its colours from the page."""

from __future__ import annotations

import math
from html import escape

from tracer.views.rows import Plot, Point, printable

_WIDTH, _HEIGHT = 880, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 872, 44, 192
_MOST_BARS = 400
_WIDEST_BAR = 24
_MOST_TICKS = 6
_MOST_DECADES = 40


def svg(plot: Plot) -> str:
    """A bar for each point, on a logarithmic scale. Where there are too many, a bar shows the tallest of several."""
    if not plot.points:
        return ""
    size = math.ceil(len(plot.points) / _MOST_BARS)
    groups = [plot.points[start : start + size] for start in range(0, len(plot.points), size)]
    bars = [max(group, key=lambda point: (point.is_marked, point.height)) for group in groups]
    powers = [math.log10(bar.height) for bar in bars if 0 < bar.height < math.inf] or [0]
    top = math.floor(max(powers)) + 1
    bottom = max(math.ceil(min(powers)) - 1, top - _MOST_DECADES)

    def level(power: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (min(max(power, bottom), top) - bottom) / (top - bottom)

    parts = [_text(_LEFT, 14, plot.title)]
    if any(bar.height == math.inf for bar in bars):
        parts.append(_text(_RIGHT, 14, f"\N{BLACK SQUARE} {plot.infinite}", "end", "tr-r"))
    for power in range(top, bottom - 1, -math.ceil((top - bottom) / _MOST_TICKS)):
        parts.append(f'<path d="M{_LEFT} {level(power):.1f}H{_RIGHT}" stroke="currentColor" opacity=".16"/>')
        parts.append(_text(_LEFT - 6, level(power) + 4, f"1e{power}", "end"))
    pitch = (_RIGHT - _LEFT) / len(bars)
    for place, bar in enumerate(bars):
        middle = _LEFT + (place + 0.5) * pitch
        if bar.height:
            parts.append(_bar(bar, middle, min(0.8 * pitch, _WIDEST_BAR), level(math.log10(bar.height))))
        if bar.is_marked:
            parts.append(f'<path class="tr-l" fill="currentColor" d="M{middle:.1f} {_TOP - 4}l-6 -11h12z"/>')
    parts += [_text(_LEFT, _HEIGHT - 10, "first line"), _text(_RIGHT, _HEIGHT - 10, "last line", "end")]
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(plot.title)}">{"".join(parts)}</svg>'


def _bar(point: Point, middle: float, width: float, top: float) -> str:
    is_finite = point.height < math.inf
    tip = escape(printable(point.label) + (f": {point.height:.3g}" if is_finite else ""))
    place = f'x="{middle - width / 2:.1f}" y="{top:.1f}" width="{width:.1f}" height="{_BOTTOM - top:.1f}"'
    return f'<rect class="tr-{"c" if is_finite else "r"}" fill="currentColor" {place}><title>{tip}</title></rect>'


def _text(x: float, y: float, text: str, anchor: str = "start", paint: str = "tr-f") -> str:
    return f'<text class="{paint}" fill="currentColor" x="{x}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'

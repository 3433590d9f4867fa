"""Tables with a row for each tensor of a run, in which repeated layers share a row."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection

from tracer.pretty import pformat
from tracer.trace import Trace
from tracer.trace.source import place_of
from tracer.views.repeats import layer_of, repeated_steps
from tracer.views.snapshots import Snapshot
from tracer.views.wrapping import clipped

_FEWEST_FOLDED = 8
_NEIGHBOURS = 3
_WIDEST = 40


def folded_table(
    trace: Trace,
    snapshots: list[Snapshot],
    headings: list[str],
    figures: Callable[[list[Snapshot]], list[str]],
    marks: dict[str, str],
) -> list[str]:
    """`figures` sums up one tensor or many. The tensors named in `marks` stay in view, with their modules."""
    hidden = _hidden(trace, snapshots, marks)
    rows = [["value", "", *headings, "where"]]
    for is_hidden, run in itertools.groupby(snapshots, lambda snapshot: snapshot.name in hidden):
        group = list(run)
        if is_hidden and len(group) >= _FEWEST_FOLDED:
            rows.append([f"  {len(group):,} more", "", *figures(group), _span_of(group)])
            continue
        for snapshot in group:
            where = _where(snapshot) + (f"  <- {marks[snapshot.name]}" if snapshot.name in marks else "")
            rows.append([f"  {clipped(snapshot.name, _WIDEST)}", pformat(snapshot.tensor), *figures([snapshot]), where])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<<" + ">" * len(headings) + "<"
    return ["  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows]


def describe_place(snapshot: Snapshot) -> str:
    """The rest of a sentence about a tensor."""
    if snapshot.call is None:
        return f", which comes from outside the trace as {snapshot.value.hint}"
    site = snapshot.call.site
    return (f" in {site.module}" if site.module else "") + (f" at {place_of(site)}" if site.file else "")


def label_of(snapshot: Snapshot) -> str:
    return snapshot.name + (describe_place(snapshot) if snapshot.call else "")


def _where(snapshot: Snapshot) -> str:
    return f"{snapshot.call.site.scope}  {place_of(snapshot.call.site)}".strip() if snapshot.call else "input"


def _hidden(trace: Trace, snapshots: list[Snapshot], marked: Collection[str]) -> set[str]:
    repeated = repeated_steps(trace)
    places = [place for place, snapshot in enumerate(snapshots) if snapshot.name in marked]
    near = {place + step for place in places for step in range(-_NEIGHBOURS, _NEIGHBOURS + 1)}
    scopes = {call.site.scope for place in places if (call := snapshots[place].call)} - {""}
    first_inputs = [snapshot.name for snapshot in snapshots if not snapshot.call][:_FEWEST_FOLDED]
    return {
        name
        for place, (name, _, call, _, _) in enumerate(snapshots)
        if place not in near
        and (call in repeated and call.site.scope not in scopes if call else name not in first_inputs)
    }


def _span_of(snapshots: list[Snapshot]) -> str:
    calls = [snapshot.call for snapshot in snapshots if snapshot.call]
    layers = [layer for call in calls if (layer := layer_of(tuple(call.site.module.split("."))))]
    if not layers:
        return "as above" if calls else "inputs"
    first, last = layers[0], layers[-1]
    if first == last:
        return ".".join(first)
    return f"{'.'.join(first)} to {last[-1] if first[:-1] == last[:-1] else '.'.join(last)}"

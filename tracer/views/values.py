"""What `trace.values` returns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch

from tracer.trace import Trace
from tracer.views.comparison import Comparison
from tracer.views.listing import Listing, Viewable
from tracer.views.numerics import Range
from tracer.views.rows import Plot, Point, counted
from tracer.views.snapshots import Culprit, Snapshot
from tracer.views.tables import describe_place, folded_table, label_of

_MOST_CULPRITS = 6


class Values(Viewable, Mapping[str, torch.Tensor]):
    """The inputs and intermediate tensors of one run, by their names in the trace. It prints as a table of ranges."""

    def __init__(self, trace: Trace, snapshots: list[Snapshot], culprits: list[Culprit]) -> None:
        self._trace, self._culprits = trace, culprits
        self._snapshots = {snapshot.name: snapshot for snapshot in snapshots}

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._snapshots[name].tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._snapshots)

    def __len__(self) -> int:
        return len(self._snapshots)

    @property
    def first_non_finite(self) -> str | None:
        """The name of the first tensor to hold a NaN or an infinity that its inputs did not."""
        return self._culprits[0].snapshot.name if self._culprits else None

    def compare(self, other: Values, *, tolerance: float = 0.0) -> Comparison:
        """How far `other` is from this run at each line. `tolerance` is a share of each tensor's largest magnitude."""
        if not isinstance(other, Values):
            raise TypeError(f"compare takes what trace.values(...) returns, not a {type(other).__name__}.")
        if not tolerance >= 0:
            raise ValueError(f"tolerance must be a number from zero up, such as 1e-4, not {tolerance!r}.")
        ours, theirs = ((values._trace, list(values._snapshots.values())) for values in (self, other))
        return Comparison(ours, theirs, tolerance)

    def listing(self) -> Listing:
        snapshots = list(self._snapshots.values())
        marks = {snapshot.name: f"new {_kind(snapshot)}" for snapshot, _ in self._culprits[:_MOST_CULPRITS]}
        table = folded_table(self._trace, snapshots, ["min", "max", "not finite"], _figures, marks)
        points = [Point(label_of(item), _height(item.range), item.name in marks) for item in snapshots]
        plot = Plot("largest magnitude of each value", points, "NaN or infinity")
        return Listing.of_text(f"Values of {self._trace.name}", "table", [*self._summary(), "", *table], plot)

    def _summary(self) -> list[str]:
        title = f"{self._trace.name}: {counted(len(self), 'value')}"
        if not self._culprits:
            return [f"{title}; no call makes a NaN or an infinity"]
        snapshot, operands = self._culprits[0]
        lines = [f"{title}; the first {_kind(snapshot)} is in {snapshot.name}{describe_place(snapshot)}"]
        if snapshot.call and snapshot.call.site.expression:
            lines.append(f"  source   {snapshot.call.site.expression}")
        for name, span in operands:
            finite = "" if math.isnan(span.least) else f"from {span.least:.4g} to {span.greatest:.4g}"
            if text := ", ".join(filter(None, (finite, span.non_finite))):
                lines.append(f"  operand  {name}: {text}")
        later = [f"  then     {_kind(snapshot)} in {label_of(snapshot)}" for snapshot, _ in self._culprits[1:]]
        if len(later) >= _MOST_CULPRITS:
            later[_MOST_CULPRITS - 1 :] = [f"  then     {len(later) - _MOST_CULPRITS + 1:,} more"]
        return lines + later


def _kind(snapshot: Snapshot) -> str:
    return "NaN" if snapshot.range.nans else "infinity"


def _figures(snapshots: list[Snapshot]) -> list[str]:
    span = Range.over([snapshot.range for snapshot in snapshots])
    return [*("" if math.isnan(end) else f"{end:.4g}" for end in (span.least, span.greatest)), span.non_finite]


def _height(span: Range) -> float:
    if span.nans or span.infinities:
        return math.inf
    return 0.0 if math.isnan(span.least) else span.magnitude

"""Where two runs part."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable

import torch

from tracer.trace import Trace, operators
from tracer.trace.ir import Value, calls_in
from tracer.views.listing import Listing, Viewable
from tracer.views.numerics import relative_error
from tracer.views.rows import Plot, Point, counted
from tracer.views.snapshots import Snapshot
from tracer.views.tables import folded_table, label_of

Run = tuple[Trace, list[Snapshot]]


class Comparison(Viewable):
    """The error of one run against another, at each tensor that both have. Names are those of the first run."""

    def __init__(self, ours: Run, theirs: Run, tolerance: float) -> None:
        pairs = _pairs(ours, theirs)
        self._trace, self._tolerance = ours[0], tolerance
        self._snapshots = {mine.name: mine for mine, _ in pairs}
        self._unmatched = len(ours[1]) - len(pairs)
        self.errors = {mine.name: relative_error(mine.tensor, other.tensor) for mine, other in pairs}
        self.first_difference = next((name for name, error in self.errors.items() if error > tolerance), None)
        self.largest_jump = _largest_jump(pairs, self.errors) if self.first_difference else None

    def listing(self) -> Listing:
        found = {self.largest_jump: "largest jump", self.first_difference: "first difference"}
        marks = {name: text for name, text in found.items() if name}
        snapshots = list(self._snapshots.values())
        table = folded_table(self._trace, snapshots, ["error"], self._figures, marks)
        points = [Point(label_of(item), self.errors[item.name], item.name in marks) for item in snapshots]
        plot = Plot(
            "error of each value, as a share of its largest magnitude", points, "another shape, NaN or infinity"
        )
        return Listing.of_text(f"Two runs of {self._trace.name}", "table", [*self._summary(), "", *table], plot)

    def describe(self, name: str) -> str:
        """The tensor of this name, where it is made, and its error."""
        return f"{label_of(self._snapshots[name])}, by {_format(self.errors[name])}"

    def _summary(self) -> list[str]:
        title = f"{self._trace.name}: {counted(len(self.errors), 'value')} compared"
        if self._unmatched:
            title += f", and {self._unmatched:,} that the other run lacks"
        if not self.first_difference:
            return [f"{title}; none differs" + (f" by more than {self._tolerance:g}" if self._tolerance else "")]
        found = {
            "first difference": self.first_difference,
            "largest jump": self.largest_jump,
            "largest error": max(self.errors, key=self.errors.__getitem__),
        }
        return [title, *(f"  {heading:16}  {self.describe(name)}" for heading, name in found.items() if name)]

    def _figures(self, snapshots: list[Snapshot]) -> list[str]:
        return [_format(max(self.errors[snapshot.name] for snapshot in snapshots))]


def _format(error: float) -> str:
    return f"{error:.1e}" if error else "0"


def _largest_jump(pairs: list[tuple[Snapshot, Snapshot]], errors: dict[str, float]) -> str | None:
    """The tensor whose error is the largest multiple of both the rounding of its dtype and every error before it."""
    worst, jump, name = 0.0, 1.0, None
    for pair in pairs:
        error = errors[pair[0].name]
        dtypes = [torch.float64, *(item.tensor.dtype for item in pair if item.tensor.is_floating_point())]
        floor = max(worst, *(torch.finfo(dtype).eps for dtype in dtypes))
        if math.isfinite(floor) and error / floor > jump:
            jump, name = error / floor, pair[0].name
        worst = max(worst, error)
    return name


def _pairs(ours: Run, theirs: Run) -> list[tuple[Snapshot, Snapshot]]:
    """Tensors match by the place in the program that made them. Those of other programs match by name."""
    mine, others = _by_origin(*ours), _by_origin(*theirs)
    left = {snapshot.name: snapshot for origin, snapshot in others.items() if origin not in mine}
    pairs = [(snapshot, others.get(origin) or left.get(snapshot.name)) for origin, snapshot in mine.items()]
    return [(snapshot, other) for snapshot, other in pairs if other]


def _by_origin(trace: Trace, snapshots: list[Snapshot]) -> dict[Hashable, Snapshot]:
    """Origins are read from the recording, since a backend's kernel makes the same value by another call.

    What only a backend makes has none. Names would not do: one more call renumbers all that follow.
    """
    recorded, counts = trace.history()[0], Counter[Hashable]()

    def numbered(key: Hashable) -> Hashable:
        counts[key] += 1
        return key, counts[key]

    origins: dict[Value, Hashable] = {value: numbered(value.hint) for value in (*recorded.inputs, *recorded.state)}
    for call in calls_in(recorded.steps):
        place = call.site, operators.name_of(call)
        origins.update((value, numbered(place)) for value in call.outputs() if value.tensor)
    # A value that is written to has a snapshot after each write.
    return {numbered(origins[item.value]): item for item in snapshots if item.value in origins}

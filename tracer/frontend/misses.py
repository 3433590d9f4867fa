"""Why a call needed a new trace, told against the nearest of the old ones."""

from __future__ import annotations

import re
from typing import Any

from tracer.frontend.entry import Stop
from tracer.frontend.guards import Guards
from tracer.frontend.guards.watches import Difference, show
from tracer.record.paths import THE_CALL
from tracer.trace.ir import Site

_MOST_DIFFERENCES = 6
_INDEX = re.compile(r"(?<=[.\[])\d+\b")


def why_missed(
    new: Guards, in_state: dict[Any, list[Difference]], stops: list[Stop]
) -> tuple[tuple[str, ...], Site | None]:
    """`in_state` has each old entry with what had changed in its state; `stops` are the traces that stopped midway."""
    if stops:
        stop = max(stops, key=lambda stop: stop.check.origin.position if stop.check else -1)
        if stop.check is None:
            return (f"the nearest trace raised {type(stop.error).__name__}: {stop.error}",), None
        where = f" in {stop.check.site.scope}" if stop.check.site.scope else ""
        looked_at = "a tensor's value" if stop.check.origin.decisions is not None else "a size or number"
        difference = Difference(
            f"{looked_at} that Python looked at{where}", show(stop.check.expected), show(stop.found)
        )
        return (str(difference),), stop.check.site
    nearest = min(
        (entry.guards.differences(new) + found for entry, found in in_state.items()),
        key=lambda found: (not found, any(difference.place == THE_CALL for difference in found), len(found)),
    )
    reasons = [str(difference) for difference in _merge_indices(nearest)]
    if len(reasons) > _MOST_DIFFERENCES:
        reasons[_MOST_DIFFERENCES:] = [f"and {len(reasons) - _MOST_DIFFERENCES} more"]
    return tuple(reasons or ["a tensor's layout or dispatch keys, or which arguments are the same object"]), None


def _merge_indices(differences: list[Difference]) -> list[Difference]:
    """The same difference in many layers is told once, with `*` for the index."""
    alike: dict[Difference, list[Difference]] = {}
    for difference in differences:
        alike.setdefault(difference._replace(place=_INDEX.sub("*", difference.place)), []).append(difference)
    return [one for merged, group in alike.items() for one in (group if len(group) < 3 else [merged])]

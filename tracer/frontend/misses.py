"""Why a call needed a new trace, told against the nearest of the old ones."""

from __future__ import annotations

import itertools
import re
from typing import Any

from tracer.frontend.entry import Entry, Stop
from tracer.guards import Difference, wording
from tracer.trace.ir import Site

_MOST_DIFFERENCES = 6
_MOST_COMPARED = 8  # Entries, the latest used first.
_INDEX = re.compile(r"(?<=[.\[])\d+\b")


def why_missed(
    entries: list[Entry], stops: list[Stop], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[str, ...], Site | None]:
    """The reasons, and the line that they concern. Ask before the call runs, since it may edit what is compared."""
    if stops:
        return _why_stopped(max(stops, key=lambda stop: stop.wasted))
    latest = sorted(entries, key=lambda entry: -entry.last_used)[:_MOST_COMPARED]
    nearest = min(
        (_differences(entry, args, kwargs) for entry in latest),
        key=lambda found: (not found, any(difference.place == wording.THE_CALL for difference in found), len(found)),
    )
    reasons = [str(difference) for difference in _merge_indices(nearest)]
    if len(reasons) > _MOST_DIFFERENCES:
        reasons[_MOST_DIFFERENCES:] = [f"and {len(reasons) - _MOST_DIFFERENCES} more"]
    return tuple(reasons or ["a tensor's layout or dispatch keys, or which arguments are the same object"]), None


def _differences(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Difference]:
    failures = itertools.islice(entry.guards.failures(args, kwargs), 1000)
    return entry.guards.setting_differences() + [wording.difference(*failure) for failure in failures]


def _why_stopped(stop: Stop) -> tuple[tuple[str, ...], Site | None]:
    if stop.error is not None:
        return (f"the nearest trace raised {type(stop.error).__name__}: {stop.error}",), None
    if stop.check is None or stop.check.origin is None:
        return ("two of its tensors share memory, or another thread wrote to its state",), None
    site = stop.check.site
    place = f"`{site.expression}`" if site.expression else "a value that Python looked at"
    where = f" in {site.scope}" if site.scope else ""
    return (str(Difference(place + where, wording.show(stop.check.expected), wording.show(stop.found))),), site


def _merge_indices(differences: list[Difference]) -> list[Difference]:
    """The same difference in many layers is told once, with `*` for the index."""
    alike: dict[Difference, list[Difference]] = {}
    for difference in differences:
        alike.setdefault(difference._replace(place=_INDEX.sub("*", difference.place)), []).append(difference)
    return [one for merged, group in alike.items() for one in (group if len(group) < 3 else [merged])]

"""Where the time and the memory of a trace go."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tracer.pretty import format_name
from tracer.trace import Trace, operators
from tracer.trace.ir import Call, Value
from tracer.views.listing import Listing, Viewable
from tracer.views.measure import Measurement, measure
from tracer.views.rows import counted

_LEAST_SHARE = 0.01  # Of the time or the memory, for a row to be shown.
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class Cost(NamedTuple):
    seconds: float = 0.0
    allocated: int = 0  # Bytes of the new tensors that the calls returned. Views count for nothing.
    calls: int = 0

    def plus(self, other: Cost) -> Cost:
        return Cost(self.seconds + other.seconds, self.allocated + other.allocated, self.calls + other.calls)


@dataclasses.dataclass(frozen=True, repr=False)
class Profile(Viewable):
    """The cost of a trace. A module's includes that of the modules inside it."""

    name: str
    total: Cost
    peak: int  # The most bytes that its results held at one time.
    runs: int
    by_module: dict[str, Cost]
    by_operation: dict[str, Cost]

    def listing(self) -> Listing:
        title = (
            f"{self.name}: {format_seconds(self.total.seconds)} in {counted(self.total.calls, 'call')} "
            f"(median of {self.runs} runs); allocates {_format_bytes(self.total.allocated)}, "
            f"peak {_format_bytes(self.peak)}"
        )
        tables = {"by module": self._module_rows(), "by operation": self._operation_rows()}
        width = max(len(name) for heading, rows in tables.items() for name in (heading, *(name for name, _ in rows)))
        lines = [title]
        for heading, rows in tables.items():
            if rows:
                lines += ["", f"{heading:{width + 2}}  {'time':>9}  {'share':>6}  {'allocated':>10}  {'calls':>6}"]
                lines += [f"  {name:{width}}  {self._figures(cost)}" for name, cost in rows]
        return Listing.of_text(f"Profile of {self.name}", "table", lines)

    def _module_rows(self) -> list[tuple[str, Cost]]:
        """A tree in the order of the calls, with the layers of each stack summed under `*`."""
        summed = _sum_by((_INDEX.sub("*", path), cost) for path, cost in self.by_module.items())
        order = {path: place for place, path in enumerate(summed)}
        paths = [path for path, cost in summed.items() if self._matters(cost) and f"{path}.*" not in summed]
        rows = []
        for path in sorted(paths, key=lambda path: [order[outer] for outer in _prefixes(path)]):
            above = [outer for outer in _prefixes(path)[:-1] if outer in paths]
            rows.append(("  " * len(above) + (path.removeprefix(f"{above[-1]}.") if above else path), summed[path]))
        return rows

    def _operation_rows(self) -> list[tuple[str, Cost]]:
        rows = [(name, cost) for name, cost in self.by_operation.items() if self._matters(cost)]
        rest = [cost for cost in self.by_operation.values() if not self._matters(cost)]
        return rows + list(_sum_by((counted(len(rest), "other"), cost) for cost in rest).items())

    def _matters(self, cost: Cost) -> bool:
        total = self.total
        return cost.seconds >= _LEAST_SHARE * total.seconds or cost.allocated > _LEAST_SHARE * total.allocated

    def _figures(self, cost: Cost) -> str:
        share = cost.seconds / (self.total.seconds or 1)
        return f"{format_seconds(cost.seconds):>9}  {share:6.1%}  {_format_bytes(cost.allocated):>10}  {cost.calls:6,}"


def profile(trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Profile:
    found = measure(trace, args, kwargs)
    by_operation = _costs(found, lambda call: [_operation(call)])
    return Profile(
        trace.name,
        Cost(sum(found.seconds), sum(found.allocated), len(found.calls)),
        found.peak,
        found.runs,
        _costs(found, lambda call: _prefixes(call.site.module)),
        dict(sorted(by_operation.items(), key=lambda item: -item[1].seconds)),
    )


def _costs(found: Measurement, names_for: Callable[[Call], list[str]]) -> dict[str, Cost]:
    each = zip(found.calls, found.seconds, found.allocated, strict=True)
    return _sum_by((name, Cost(seconds, size, 1)) for call, seconds, size in each for name in names_for(call))


def _sum_by(costs: Iterable[tuple[str, Cost]]) -> dict[str, Cost]:
    sums: dict[str, Cost] = {}
    for name, cost in costs:
        sums[name] = sums.get(name, Cost()).plus(cost)
    return sums


def _prefixes(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def _operation(call: Call) -> str:
    if type(call.target) is Value:
        return _INDEX.sub("*", call.target.hint)
    return operators.name_of(call) or getattr(call.target, "__name__", None) or format_name(call.target)


def format_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"


def _format_bytes(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size} B"

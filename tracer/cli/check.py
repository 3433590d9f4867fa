"""`tracer check`."""

from __future__ import annotations

import argparse
import math
from typing import Any, NamedTuple

import torch

import tracer
from tracer.cli.compare import TOLERANCES, Gap, largest_gap
from tracer.cli.loading import load
from tracer.cli.output import gist, progress, say
from tracer.cli.samples import Inputs, Samples, Size, label_of
from tracer.cli.warming import WARM_CALLS
from tracer.views.listing import Listing
from tracer.views.rows import counted

_CALLS = WARM_CALLS + 1


class _Outcome(NamedTuple):
    inputs: str
    hits: int
    gap: Gap
    first_line: str  # Where the difference starts, if it is above the tolerance.


def check(options: argparse.Namespace) -> int:
    model = load(options)
    batch, length = options.batch, options.length
    samples = Samples(model, Size(batch, length))
    fast = tracer.jit(model, backend=options.backend)
    # No text is longer than the one that the model is known to take. The last size comes back to the first.
    sizes = [
        Size(batch, length),
        Size(batch + 1, max(1, length - 3), padded=True),
        Size(batch + 2, max(1, length // 2)),
        Size(batch + 3, max(1, length - 5), padded=True),
        Size(batch, length),
    ]
    tolerance = options.tolerance
    if tolerance is None:
        tolerance = 0.0 if options.backend == "python" else TOLERANCES[options.dtype]
    outcomes = []
    with progress(f"checking {type(model).__name__}") as advance:
        for done, size in enumerate(sizes, start=1):
            if outcome := _compare(model, fast, samples, size, tolerance):
                outcomes.append(outcome)
            advance(done / len(sizes))
    _report(type(model).__name__, outcomes, tolerance).show()
    if tracer.stats(fast).eager_calls:
        print()
        tracer.explain(fast).show()
    return int(any(outcome.gap.size > tolerance for outcome in outcomes))


def _compare(model: Any, fast: Any, samples: Samples, size: Size, tolerance: float) -> _Outcome | None:
    hits, gaps, first_line = tracer.stats(fast).hits, [], ""
    for seed in range(_CALLS):
        inputs = samples(size)
        label = label_of(inputs, size)
        try:
            torch.manual_seed(seed)  # Some models draw random numbers even in eval mode.
            expected = model(**{name: tensor.clone() for name, tensor in inputs.items()})
        except Exception as error:
            say(f"skipped {label}, on which eager fails: {gist(error)}")
            return None
        try:
            torch.manual_seed(seed)
            gaps.append(largest_gap(expected, fast(**inputs)))
        except Exception as error:
            gaps.append(Gap(math.inf, f"tracer raised {type(error).__name__}: {gist(error)}"))
        if gaps[-1].size > tolerance and not first_line:
            first_line = _first_line(fast, inputs, tolerance)
    return _Outcome(label, tracer.stats(fast).hits - hits, max(gaps), first_line)


def _first_line(fast: Any, inputs: Inputs, tolerance: float) -> str:
    """Where the backend's form of the last trace parts from the calls that were recorded."""
    try:
        trace = tracer.last_trace(fast)
        comparison = trace.history()[0].values(**inputs).compare(trace.values(**inputs), tolerance=tolerance)
    except Exception as error:
        return f"cannot compare line by line: {gist(error)}"
    if comparison.first_difference is None:
        return "no line differs from the recording, so the backend is not the cause"
    return f"first line that differs: {comparison.describe(comparison.first_difference)}"


def _report(name: str, outcomes: list[_Outcome], tolerance: float) -> Listing:
    width = max(len(outcome.inputs) for outcome in outcomes)
    lines = [f"{'inputs':{width + 2}}  replayed  largest difference"]
    for inputs, hits, gap, first_line in outcomes:
        size = f"{gap.size:.1e}" if gap.size else "none"
        verdict = f"  DIFFERS: {gap.where}" if gap.size > tolerance else ""
        lines.append(f"  {inputs:{width}}  {f'{hits} of {_CALLS}':>8}  {size}{verdict}")
        if first_line:
            lines.append(f"    {first_line}")
    within = f"within {tolerance:g}" if tolerance else "bit for bit"
    if failed := sum(outcome.gap.size > tolerance for outcome in outcomes):
        lines.append(f"{name} does not match eager {within}, in {failed} of {counted(len(outcomes), 'row')}.")
    else:
        lines.append(f"{name} matches eager {within}, in {len(outcomes) * _CALLS} calls.")
    return Listing.of_text(name, "table", lines)

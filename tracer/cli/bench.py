"""`tracer bench`."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import tracer
from tracer.cli.loading import load
from tracer.cli.output import CommandError, gist, progress
from tracer.cli.samples import Inputs, Samples, Size, describe_inputs
from tracer.cli.warming import WARM_CALLS, warm
from tracer.views.listing import Listing
from tracer.views.profile import format_seconds
from tracer.views.rows import counted

_FEWEST_ROUNDS = 5


def bench(options: argparse.Namespace) -> int:
    model, size = load(options), Size(options.batch, options.length)
    inputs = Samples(model, size)(size)
    fast = tracer.jit(model, backend=options.backend)
    contenders = {"eager": model, "tracer": fast}
    if options.compile:
        contenders["torch.compile"] = torch.compile(model)
    warm_up = {}
    for name, call in contenders.items():
        try:
            warm_up[name] = _seconds(functools.partial(warm, name, call, inputs))
        except Exception as error:
            raise CommandError(f"{name} fails on this model: {gist(error)}.") from error
    samples = _alternate(contenders, inputs, options.seconds)
    medians = {name: statistics.median(times) for name, times in samples.items()}
    lines = [
        f"{type(model).__name__}({describe_inputs(inputs)})",
        f"{options.dtype} on {counted(torch.get_num_threads(), 'CPU thread')}; median of {len(samples['eager'])} calls",
        "",
        f"{'run by':15}  {'a call':>9}  {'speed-up':>8}  {f'first {WARM_CALLS} calls':>13}",
    ]
    for name, median in medians.items():
        ratio = medians["eager"] / median
        lines.append(f"  {name:13}  {format_seconds(median):>9}  {ratio:7.2f}x  {format_seconds(warm_up[name]):>13}")
    Listing.of_text(lines[0], "table", lines).show()
    if tracer.stats(fast).eager_calls:
        print()
        tracer.explain(fast).show()
    return 0


def _alternate(contenders: dict[str, Any], inputs: Inputs, seconds_each: float) -> dict[str, list[float]]:
    """Time one call of each in turn, so that all of them meet the same noise."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    spent, budget = 0.0, seconds_each * len(contenders)
    with progress("timing") as advance:
        while (done := min(spent / budget, len(samples["eager"]) / _FEWEST_ROUNDS)) < 1:
            advance(done)
            for name, call in contenders.items():
                samples[name].append(_seconds(functools.partial(call, **inputs)))
                spent += samples[name][-1]
    return samples


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start

"""Lays out the figures of a benchmark run beside their targets."""

import platform
import statistics
from collections import defaultdict
from typing import NamedTuple

import torch
from pytest_benchmark.plugin import pytest_benchmark_generate_machine_info


class Target(NamedTuple):
    at_least: float | None
    at_most: float | None
    each: bool

    def summary(self, values):
        """The one number that stands for a row, and how it fares."""
        if self.each:
            value, note = (max if self.at_least is None else min)(values), " (worst case)"
        elif min(values) > 0:
            value, note = statistics.geometric_mean(values), ""
        else:  # A difference of two timings can come out below zero, where no geometric mean exists.
            value, note = statistics.mean(values), " (arithmetic mean)"
        if self.at_least is not None:
            return value, f">= {self.at_least:g}: {'met' if value >= self.at_least else 'MISSED'}{note}"
        if self.at_most is not None:
            return value, f"<= {self.at_most:g}: {'met' if value <= self.at_most else 'MISSED'}{note}"
        return value, note


class Figure(NamedTuple):
    title: str
    case: str
    value: float
    target: Target


def table_lines(figures):
    """One row for each title, with its cases below it."""
    rows = defaultdict(list)
    for figure in figures:
        rows[figure.title].append(figure)
    width = max(max(len(figure.title), len(figure.case) + 4) for figure in figures)
    for title, cases in rows.items():
        value, verdict = cases[0].target.summary([figure.value for figure in cases])
        yield f"{title:{width}} {value:9.3f}  {verdict}".rstrip()
        yield from (f"    {figure.case:{width - 4}} {figure.value:9.3f}" for figure in cases if figure.case)


def machine():
    processor = pytest_benchmark_generate_machine_info()["cpu"].get("brand_raw") or platform.processor()
    return (
        f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads, "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )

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

    def verdict(self, mean, values):
        judged = values if self.each else [mean]
        scope = " each" if self.each else ""
        if self.at_least is not None:
            return f">= {self.at_least:g}{scope}: {'met' if min(judged) >= self.at_least else 'MISSED'}"
        if self.at_most is not None:
            return f"<= {self.at_most:g}{scope}: {'met' if max(judged) <= self.at_most else 'MISSED'}"
        return ""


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
        values = [figure.value for figure in cases]
        # A difference of two timings can come out below zero, where no geometric mean exists.
        positive = min(values) > 0
        mean = statistics.geometric_mean(values) if positive else statistics.mean(values)
        note = "" if positive else "  (arithmetic mean)"
        yield f"{title:{width}} {mean:9.3f}  {cases[0].target.verdict(mean, values)}{note}".rstrip()
        yield from (f"    {figure.case:{width - 4}} {figure.value:9.3f}" for figure in cases if figure.case)


def machine():
    processor = pytest_benchmark_generate_machine_info()["cpu"].get("brand_raw") or platform.processor()
    return (
        f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads, "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )

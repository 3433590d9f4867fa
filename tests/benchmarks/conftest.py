"""The fixtures of a benchmark, and the table of ratios that ends a run.

def test_flatten(compare, report):
    seconds = compare(tracer=lambda: ours(tree), torch=lambda: theirs(tree))
    report("flatten: speed-up over torch", seconds["torch"] / seconds["tracer"], at_least=10)
"""

import gc
import math
import statistics
import timeit

import pytest
import torch

from tests.benchmarks.table import Figure, Target, machine, table_lines

ROUND_SECONDS = 0.005  # Long enough for the clock, short enough that all contenders meet the same noise.
BUDGET_SECONDS = 1.0
FEWEST_ROUNDS = 5
FIGURES = pytest.StashKey[list[Figure]]()


@pytest.fixture(autouse=True)
def inference_with_a_fresh_compiler():
    """What torch.compile learnt from one benchmark would make it compile the next for dynamic shapes."""
    with torch.no_grad():
        yield
    torch.compiler.reset()


def _calibrate(call):
    """How many calls fill a round, and how long that round takes."""
    if (elapsed := timeit.timeit(call, number=1)) > 1:  # A call this long fills a round, warm or not.
        return 1, elapsed
    calls = 1
    while (elapsed := timeit.timeit(call, number=calls)) < ROUND_SECONDS:
        calls *= 2
    return calls, elapsed


@pytest.fixture
def compare(benchmark):
    """Times callables in alternating rounds, once a test, and returns each one's median seconds a call.

    The first is the subject, which pytest-benchmark times and stores; its peers run between its rounds.
    """

    def run(*, rounds=None, **contenders):
        subject, *peers = contenders
        plans = {name: _calibrate(call) for name, call in contenders.items()}
        samples = {name: [] for name in peers}

        def time_peers():
            for name in peers:
                calls = plans[name][0]
                samples[name].append(timeit.timeit(contenders[name], gc.enable, number=calls) / calls)

        one_round = sum(elapsed for _, elapsed in plans.values())
        rounds = rounds or max(FEWEST_ROUNDS, math.ceil(BUDGET_SECONDS / one_round))
        benchmark.pedantic(contenders[subject], teardown=time_peers, iterations=plans[subject][0], rounds=rounds)
        seconds = {subject: benchmark.stats["median"]} | {name: statistics.median(samples[name]) for name in peers}
        benchmark.extra_info["seconds"] = seconds
        return seconds

    return run


@pytest.fixture
def report(request):
    """Adds a figure to the closing table. Targets are shown there and never asserted: timings vary by machine.

    Figures of one title share a row. Its target applies to their geometric mean, or with `each` to all of them.
    """

    def add(title, value, *, at_least=None, at_most=None, each=False, case=None):
        if case is None:
            case = request.node.callspec.id if hasattr(request.node, "callspec") else ""
        figure = Figure(title, case, value, Target(at_least, at_most, each))
        request.config.stash.setdefault(FIGURES, []).append(figure)

    return add


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if figures := config.stash.get(FIGURES, None):
        terminalreporter.section("ratios (geometric means)")
        for line in (*table_lines(figures), "", machine()):
            terminalreporter.line(line)

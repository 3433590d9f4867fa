"""What a wrapper costs beside eager on programs that it cannot speed up."""

import contextlib
import itertools
import random
import time

import pytest
import torch
from torch import nn

import tracer

pytestmark = pytest.mark.filterwarnings("ignore")
CALLS = 1000
STEPS = 400  # Enough for a millisecond a call.


def steps(x, count):
    for _ in range(count):
        x = (x * 1.001 + 0.1).tanh()
    return x


def keys_that_never_repeat():
    return lambda label: steps(torch.ones(4, 8), STEPS) + len(label), ("a" * at for at in itertools.count())


def keys_that_come_three_times():
    return keys_that_never_repeat()[0], ("a" * (at // 3) for at in itertools.count())


def loop_of_random_length():
    draws = random.Random(0)
    return lambda count: steps(torch.ones(4, 8), count), iter(lambda: draws.randrange(STEPS, 2 * STEPS), None)


def solver():
    def shrink(x):
        while x.norm() > 1e-4:
            x = x * 0.8 + x * 0.1
        return x

    draws = random.Random(0)
    return shrink, iter(lambda: torch.full((32,), 10 ** draws.uniform(8, 16)), None)


def write_into_a_large_table():
    table, rows = torch.zeros(100_000, 128), torch.ones(2000, 128)
    places = torch.arange(0, 100_000, 50)
    return lambda scale: table.index_add_(0, places, steps(rows, 3) * scale)[0].sum(), itertools.count(1.0)


def print_before_tiny_layers():
    layers = [nn.Tanh() for _ in range(1000)]

    def chain(x):
        print(end="")
        for layer in layers:
            x = layer(x)
        return x

    return chain, itertools.repeat(torch.ones(4, 8))


def always_raising():
    def fail(x):
        steps(x, STEPS)
        raise ValueError

    return fail, itertools.repeat(torch.ones(4, 8))


def sum_over_many_objects():
    class Item:
        weight = 1

    items = [Item() for _ in range(50_000)]
    return lambda x: x * sum(item.weight for item in items), itertools.repeat(torch.ones(4, 8))


PROGRAMS = [
    *(keys_that_never_repeat, keys_that_come_three_times, loop_of_random_length, solver),
    *(write_into_a_large_table, print_before_tiny_layers, always_raising, sum_over_many_objects),
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_budget(report, program):
    function, arguments = program()
    tracer.jit(torch.neg)(torch.ones(1))  # The import is not the wrapper's cost.
    contenders = {"tracer": tracer.jit(function), "eager": function}

    def ratio(count):
        seconds = dict.fromkeys(contenders, 0.0)
        for argument, (name, call) in itertools.product(itertools.islice(arguments, count), contenders.items()):
            start = time.perf_counter()
            with contextlib.suppress(ValueError):
                call(argument)
            seconds[name] += time.perf_counter() - start
        return seconds["tracer"] / seconds["eager"]

    report("budget: the first 1,000 calls / eager's", ratio(CALLS), at_most=1.5, each=True)
    report("budget: the next 1,000 / eager's", ratio(CALLS), at_most=1.1, each=True)

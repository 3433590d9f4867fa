"""What this machine can do at best, measured by loops that do nothing else."""

import functools
import timeit

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tracer.backends.native import plan
from tracer.backends.native.language import Variable, lanes, loop, multiply_add, splat
from tracer.backends.native.threads import share, thread

_SUMS, _STEPS = 12, 2_000_000
_STREAMS, _AHEAD = 4, 1024


def _multiply(out, steps):
    factor = out.at(thread()).load()
    sums = [Variable(splat(float(number))) for number in range(_SUMS)]
    for _ in loop(0, steps):
        for total in sums:
            total.set(multiply_add(total.get(), factor, factor))
    out.at(thread()).store(sum(total.get() for total in sums))


def _read(out, memory):
    total, (start, stop) = Variable(splat(0.0)), share(memory.shape[1] // lanes())
    for place in loop(start * lanes(), stop * lanes(), lanes()):
        for stream in range(_STREAMS):
            memory.at(stream, place + _AHEAD).prefetch(level=1)
        total.set(total.get() + sum(memory.at(stream, place).load() for stream in range(_STREAMS)))
    out.at(thread()).store(total.get())


def _best_seconds(stage, argument):
    def planner(made, *operands):
        made.add(stage, *operands, work=1 << 40)

    def call():
        assert plan.run(planner, torch.zeros(torch.get_num_threads(), 64), argument) is not None

    return min(timeit.repeat(call, number=1, repeat=20))


@functools.cache
def peak_flops():
    """In float32, on all of torch's threads."""
    return 2 * _SUMS * _STEPS * plan.processor().lanes * torch.get_num_threads() / _best_seconds(_multiply, _STEPS)


@functools.cache
def bytes_a_second():
    memory = torch.ones(_STREAMS, (1 << 25) + 1040)
    return memory.nbytes / _best_seconds(_read, memory)


def flops_of(call):
    """Of the products and convolutions in an eager call."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()

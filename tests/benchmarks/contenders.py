"""The ways to run a model that the benchmarks set against each other."""

import functools

import torch

import tracer
from tests.replay import replaying, warm

WRAPPERS = {
    "eager": lambda model: model,
    "tracer": tracer.jit,
    "tracer_python": functools.partial(tracer.jit, backend="python"),
    "tracer_inductor": functools.partial(tracer.jit, backend="inductor"),
    "compile": torch.compile,
    "compile_eager": functools.partial(torch.compile, backend="eager"),
}


def warmed(contender, target, /, *args, **kwargs):
    """A warm call of `target` under one contender, as a function of no arguments."""
    wrapper = WRAPPERS[contender](target)
    call = functools.partial(wrapper, *args, **kwargs)
    if contender.startswith("tracer"):
        warm(call)
        with replaying(wrapper):
            call()
    else:
        call()
    return call


def all_warmed(contenders, target, /, *args, **kwargs):
    return {contender: warmed(contender, target, *args, **kwargs) for contender in contenders}

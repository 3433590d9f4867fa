"""Turns a real call into a step of a trace, and keeps the promises that size rules ask for."""

import operator

import torch

from tracer.trace import operators
from tracer.trace.ir import Call, TensorInfo, Value, Varies, values_in
from tracer.trace.sizes import infer_sizes


def tensors_in(nest):
    if isinstance(nest, torch.Tensor):
        return [nest]
    if isinstance(nest, slice):
        nest = nest.start, nest.stop, nest.step
    items = nest.values() if isinstance(nest, dict) else nest if isinstance(nest, tuple | list) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def map_leaves(change, nest):
    if isinstance(nest, tuple | list):
        return (list if isinstance(nest, list) else tuple)(map_leaves(change, item) for item in nest)
    if isinstance(nest, dict):
        return {key: map_leaves(change, item) for key, item in nest.items()}
    if isinstance(nest, slice):
        return slice(*map_leaves(change, (nest.start, nest.stop, nest.step)))
    return change(nest)


def value_of(tensor):
    return Value("t", TensorInfo.of(tensor, Varies.WITH_SIZES))


def step_of(target, *args, **kwargs):
    """The step for a call that has not run, and the value for the id of each tensor."""
    values = {id(tensor): value_of(tensor) for tensor in tensors_in((args, kwargs))}
    call = Call(target, *map_leaves(lambda leaf: values.get(id(leaf), leaf), (args, kwargs)))
    call.writes = tuple(values_in(operators.written_arguments(target, call.args, call.kwargs)))
    return call, values


class Formulas:
    """Run-time sizes as formulas, to be evaluated for other inputs."""

    def __init__(self):
        self.steps, self.checks = {}, []

    def compute(self, function, a, b):
        value = Value("size", number=function(*(each.number if type(each) is Value else each for each in (a, b))))
        self.steps[value] = function, a, b
        return value

    def infer(self, call, sizes_of):
        def assume(test):
            return lambda a, b: self.checks.append((test, a, b))

        return infer_sizes(call, sizes_of, assume(operator.eq), self.compute, assume(operator.le))

    def evaluate(self, size, numbers):
        if size in self.steps:
            function, a, b = self.steps[size]
            return function(self.evaluate(a, numbers), self.evaluate(b, numbers))
        return numbers[size] if type(size) is Value else size

    def hold(self, numbers):
        return all(test(self.evaluate(a, numbers), self.evaluate(b, numbers)) for test, a, b in self.checks)

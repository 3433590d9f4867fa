"""Functions that use a tree library, ours or torch's."""

import dataclasses
import itertools
from collections import deque

import torch
import torch.utils._pytree as torch_pytree

import tracer
from tests.cases.kit import data, mlp, phases, replays, sweep, vary
from tracer import pytree


def registration_between_calls(jit, library, register):
    class Bag(dict):
        pass

    fast = jit(lambda bag, x: x * len(library.tree_leaves(bag)))
    yield from phases(
        lambda: fast(Bag(a=1, b=2), data()),
        lambda: register(Bag, lambda bag: ([*bag.values()], [*bag]), lambda values, keys: Bag(zip(keys, values))),  # noqa: B905
    )


@replays
def type_registered_here(jit):
    yield from registration_between_calls(jit, pytree, pytree.register_pytree_node)


@replays
def type_registered_with_torch(jit):
    yield from registration_between_calls(jit, pytree, torch_pytree.register_pytree_node)


@replays
def torchs_own_library(jit):
    yield from registration_between_calls(jit, torch_pytree, torch_pytree.register_pytree_node)


@dataclasses.dataclass
class Scaled:
    values: torch.Tensor
    factor: float


@replays
def fields_that_only_the_library_reads(jit):
    pytree.register_dataclass(Scaled)
    fast = jit(lambda scaled: pytree.tree_reduce(lambda a, b: a * b, scaled))
    yield from sweep(lambda factor: fast(Scaled(data(), factor)), 2.0, 3.0, 4.0)


@replays
def state_that_only_the_library_reads(jit):
    pytree.register_dataclass(Scaled)
    scaled, model = Scaled(data(), 2.0), mlp()
    fast = jit(lambda x: pytree.tree_map(lambda leaf: model(x) * leaf, [scaled, {"one": 1}]))
    yield from vary(lambda: fast(data()), scaled, "factor", 3.0)


def spec_as_an_argument(jit):
    fast = jit(lambda x, spec: pytree.tree_unflatten([x + 1, x + 2], spec))
    specs = [pytree.tree_structure(tree) for tree in ([0, 0], (0, 0), {"a": 0, "b": 0}, {"b": 0, "c": 0})]
    for _ in range(4):
        yield from sweep(lambda spec: fast(data(), spec), *specs)


def key_and_text_of_the_arguments(jit):
    fast = jit(lambda x, extra: (x + 1, str(tracer.cache_key(x, extra)), tracer.pformat([x, extra])))
    yield from sweep(lambda size: fast(data(size), Scaled(data(size), size / 2)), 2, 3, 4, 5)


class Padded:
    def __init__(self, rows):
        rows.append(None)
        self.rows = rows


@replays
def constructor_that_edits_its_children(jit):
    pytree.register_pytree_node(Padded, lambda padded: ([padded.rows], None), lambda rows, _: Padded(*rows))
    fast = jit(lambda x: Padded([x + 1]))
    yield from sweep(lambda rows: fast(data(rows)).rows, 2, 3)


def registered_type_whose_functions_leave_something_out(jit):
    usual = {"beams": 1}

    class Result:
        def __init__(self, x):
            self.x, self.options, self.recent, self.activation = x, usual, deque(), lambda x: x

    pytree.register_pytree_node(Result, lambda result: ([result.x], None), lambda parts, _: Result(*parts))

    def changed(name, make):
        def call(x):
            result = Result(x * 2)
            setattr(result, name, make())
            return result

        return jit(call)

    def look(result):
        return result.options is usual, result.recent.maxlen, result.activation(result.x)

    changes = {"options": usual.copy, "recent": lambda: deque(maxlen=2), "activation": lambda: lambda x: -x}
    for fast in itertools.starmap(changed, changes.items()):
        yield from sweep(lambda rows, fast=fast: look(fast(data(rows, 4))), 2, 3)

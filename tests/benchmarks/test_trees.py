"""Flatten, unflatten and map against torch's pytree, optree and JAX."""

import functools
import math
import random
import time
from collections import OrderedDict

import pytest
import torch
import torch.utils._pytree as torch_pytree

import tracer
from tracer import pytree
from tracer.pytree import recurring, spec

OPERATIONS = ["flatten", "unflatten", "map"]


def tensor():
    return torch.empty(0)


def model_output():
    from transformers.modeling_outputs import CausalLMOutputWithPast

    layers = tuple(tensor() for _ in range(13))
    return CausalLMOutputWithPast(loss=tensor(), logits=tensor(), hidden_states=layers, attentions=layers[1:])


TREES = {
    "arguments-5": lambda: ((tensor(), tensor()), {"mask": tensor(), "scale": 0.5, "causal": True}),
    "kv-cache-64": lambda: tuple((tensor(), tensor()) for _ in range(32)),
    "state-dict-300": lambda: OrderedDict((f"layers.{index}.weight", tensor()) for index in range(300)),
    "optimizer-800": lambda: {
        "state": {index: {"step": tensor(), "exp_avg": tensor(), "exp_avg_sq": tensor()} for index in range(200)},
        "param_groups": [{"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "params": [*range(200)]}],
    },
    "records-10000": lambda: [
        {"id": index, "text": "a", "tokens": tensor(), "span": (index, index + 1)} for index in range(2000)
    ],
    "model-output-27": model_output,
}


def identity(leaf):
    return leaf


def call_of(library, operation, tree, **options):
    leaves, structure = library.tree_flatten(tree, **options)
    if operation == "flatten":
        return functools.partial(library.tree_flatten, tree, **options)
    if operation == "map":
        return functools.partial(library.tree_map, identity, tree, **options)
    arguments = (leaves, structure) if library in (pytree, torch_pytree) else (structure, leaves)
    return functools.partial(library.tree_unflatten, *arguments)


@pytest.fixture(scope="module")
def peers():
    """optree and JAX, which take a ModelOutput apart with the functions that transformers gives torch."""
    optree, jax = pytest.importorskip("optree"), pytest.importorskip("jax")
    node = torch_pytree.SUPPORTED_NODES[type(model_output())]
    functions = node.flatten_fn, lambda keys, values: node.unflatten_fn(values, keys)
    optree.register_pytree_node(node.type, *functions, namespace="benchmark")
    jax.tree_util.register_pytree_node(node.type, *functions)
    return optree, jax.tree_util


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("name", TREES)
def test_repeated_structure(compare, report, peers, name, operation):
    tree, (optree, jax) = TREES[name](), peers
    seconds = compare(
        tracer=warmed(operation, tree),
        torch=call_of(torch_pytree, operation, tree),
        optree=call_of(optree, operation, tree, namespace="benchmark"),
        jax=call_of(jax, operation, tree),
    )
    for peer, target in {"torch": 10, "optree": 2, "jax": 1}.items():
        report(f"trees, repeated: speed-up over {peer}", seconds[peer] / seconds["tracer"], at_least=target)
    report("trees, repeated: each against optree", seconds["optree"] / seconds["tracer"], at_least=1, each=True)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_registered_model_output(compare, report, operation):
    """Above, a ModelOutput is left to the registration that Transformers makes with torch."""
    tree = model_output()
    pytree.register_model_output(type(tree))
    try:
        seconds = compare(tracer=warmed(operation, tree), torch=call_of(torch_pytree, operation, tree))
    finally:
        pytree.unregister(type(tree))
    report("trees, after register_model_output: speed-up over torch", seconds["torch"] / seconds["tracer"])


def warmed(operation, tree):
    for _ in range(3 * spec.REPEATS_BEFORE_CODE):
        pytree.tree_map(identity, tree)
    return call_of(pytree, operation, tree)


@pytest.fixture
def never_recurring(monkeypatch):
    """Every call pays for counting its shape, and none is rewarded with generated code."""
    with monkeypatch.context() as patch:
        for module in (spec, recurring):
            patch.setattr(module, "REPEATS_BEFORE_CODE", math.inf)
        recurring.clear()
        yield
        assert not recurring.cache.shapes
    recurring.clear()


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("name", TREES)
def test_new_structure(compare, report, never_recurring, name, operation):
    tree = TREES[name]()
    seconds = compare(tracer=call_of(pytree, operation, tree), torch=call_of(torch_pytree, operation, tree))
    report("trees, never seen: speed-up over torch", seconds["torch"] / seconds["tracer"], at_least=3)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_records_of_a_new_length(compare, report, peers, never_recurring, operation):
    tree, (optree, jax) = TREES["records-10000"](), peers
    seconds = compare(
        tracer=call_of(pytree, operation, tree),
        optree=call_of(optree, operation, tree),
        jax=call_of(jax, operation, tree),
    )
    for peer in ("optree", "jax"):
        report(f"trees, records never seen: speed-up over {peer}", seconds[peer] / seconds["tracer"], at_least=1)


def random_tree(generator, leaves):
    if leaves == 1:
        return 0
    cuts = sorted(generator.sample(range(1, leaves), min(leaves - 1, generator.randint(1, 6))))
    children = [random_tree(generator, stop - start) for start, stop in zip([0, *cuts], [*cuts, leaves], strict=True)]
    return generator.choice([list, tuple, lambda items: dict(enumerate(items))])(children)


def seconds_of(function, inputs):
    start = time.process_time()
    for value in inputs:
        function(value)
    return time.process_time() - start


@pytest.mark.parametrize("leaves", [20, 1000])
def test_random_structures_seen_once(report, leaves):
    generator = random.Random(leaves)
    ours, theirs = (functools.partial(library.tree_map, identity) for library in (pytree, torch_pytree))
    ratios = []
    for _ in range(9):
        trees = [random_tree(generator, leaves) for _ in range(10_000 // leaves)]
        ratios.append(seconds_of(theirs, trees) / seconds_of(ours, trees))
    report("trees, random and seen once: speed-up of map over torch", sorted(ratios)[len(ratios) // 2], at_least=3)


SCALING = {
    "map": lambda tree: pytree.tree_map(identity, tree),
    "paths": pytree.tree_leaves_with_path,
    "json": lambda tree: pytree.treespec_loads(pytree.treespec_dumps(pytree.tree_structure(tree))),
    "cache_key": tracer.cache_key,
}


@pytest.mark.parametrize("operation", SCALING)
def test_time_is_linear(report, operation):
    small, large = ([{"a": index, "b": (index, 1, 2)} for index in range(leaves // 4)] for leaves in (10**5, 10**6))
    ratio = seconds_of(SCALING[operation], [large]) / seconds_of(SCALING[operation], [small] * 10)
    report("trees: time a leaf at a million leaves / at 100,000", ratio, at_most=2, each=True)

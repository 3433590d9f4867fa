"""`cache_key` tells apart all that a function could, and nothing else."""

import dataclasses
import gc
import types
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from transformers import BatchEncoding, DynamicCache
from transformers.modeling_outputs import BaseModelOutput

from tracer import cache_key, pytree

Config, OtherConfig = (dataclasses.make_dataclass("Config", ["size"]) for _ in range(2))
Point = namedtuple("Point", "x")
LINEAR, OTHER_LINEAR = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)


def looped():
    items = [1]
    items.append(items)
    return items


def cache_of(length):
    cache = DynamicCache()
    cache.update(torch.ones(1, 1, length, 4), torch.ones(1, 1, length, 4), 0)
    return cache


def noted(output, note):
    output.note = note
    return output


def values():
    """No two of these may share a key."""
    x, inner = torch.rand(2, 3), [1]
    return [
        *(1, 1.0, True, "1", b"1", 1 + 0j, np.float32(1), np.float64(1), 0.0, -0.0, float("nan"), None, ...),
        *((1,), (1.0,), (True,), [1], {1}, {1.0}, frozenset({1}), Point(1), torch.Size([1]), bytearray(b"1")),
        *({1: 0}, {1.0: 0}, {True: 0}, {(1,): 0}, {(1.0,): 0}, {0.0: 0}, {-0.0: 0}, {float("nan"): 0}),
        *({"a": 0, "b": 0}, {"b": 0, "a": 0}, OrderedDict(a=0, b=0), defaultdict(int), defaultdict(list)),
        *(deque([1]), deque([1], maxlen=1), slice(1), slice(1.0), slice(x), range(0), range(3, 3)),
        *(np.zeros(5000), np.eye(1, 5000, 2500)[0], np.zeros((1, 5000)), np.zeros(5000, dtype=np.int64)),
        *(np.ma.array([1, 2], mask=[0, 1], fill_value=2), np.ma.array([1, 2], mask=[0, 0], fill_value=2)),
        *(np.array([1, "a"], dtype=object), np.array([1.0, "a"], dtype=object)),
        *(x, x.double(), torch.rand(3, 2), torch.rand(3, 2).T, x.to("meta"), x.to_sparse(), x.clone().requires_grad_()),
        *(torch.nn.Parameter(x), [x, x], [x, x.clone()], [inner, inner], [[1], [1]], looped(), [1, [1]]),
        *(Config(1), Config(2), OtherConfig(1), types.SimpleNamespace(size=1), LINEAR, OTHER_LINEAR, LINEAR.forward),
        *(BaseModelOutput(x), noted(BaseModelOutput(x), 1), BatchEncoding({"ids": x}), cache_of(1), cache_of(2)),
    ]


def test_different_values_have_different_keys_and_copies_the_same():
    keys, again = ([cache_key(value) for value in values()] for _ in range(2))
    for key, copy in zip(keys, again, strict=True):
        assert [other for other in keys if other == copy] == [key]
        assert hash(key) == hash(copy)


def test_positions_names_and_their_order_count():
    assert len({cache_key(1, 2), cache_key((1, 2)), cache_key(1, b=2), cache_key(a=1, b=2), cache_key(b=2, a=1)}) == 5


def test_a_key_does_not_change_with_its_arguments():
    array, items = np.zeros(3), [1]
    key = cache_key(array, items)
    array[1] = items[0] = 2
    assert key == cache_key(np.zeros(3), [1])


@pytest.mark.parametrize(
    ("key", "text"),
    [
        (cache_key(torch.ones(2, 3), mask=None, scale=0.5), "(f32[2,3], mask=None, scale=0.5)"),
        (cache_key(), "()"),
        (cache_key({"a": (1,)}, Config(slice(2))), "({'a': (1,)}, Config(size=slice(None, 2, None)))"),
        (cache_key(torch.ones(2, requires_grad=True), np.ones(2)), "(f32[2]{grad}, np.f64[2])"),
        (cache_key(looped(), LINEAR), "(#1=[1, #1], <Linear>)"),
    ],
)
def test_str_reads_like_the_call(key, text):
    assert str(key) == text


def test_a_key_keeps_no_tensor_or_module_alive():
    arguments = [torch.ones(1), torch.nn.Linear(1, 1)]
    key, references = cache_key(*arguments), [weakref.ref(argument) for argument in arguments]
    arguments.clear()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert str(key) == "(f32[1], <Linear>)"


def test_the_context_of_a_registered_node_counts_by_type():
    cls = dataclasses.make_dataclass("Scaled", ["scale"])
    pytree.register_pytree_node(cls, lambda node: ([], node.scale), lambda _, scale: cls(scale))
    try:
        assert cache_key(cls(1)) == cache_key(cls(1)) != cache_key(cls(1.0))
    finally:
        pytree.unregister(cls)

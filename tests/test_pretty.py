"""`pformat` prints anything, in bounded time and size."""

import dataclasses
import enum
from collections import UserDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from transformers import BatchEncoding, DynamicCache
from transformers.modeling_outputs import CausalLMOutput

from tests.pytree.corpus import Bag, Box, nested
from tracer import pformat
from tracer.pretty import format_name, format_tensor


class Hostile:
    def __repr__(self):
        raise RuntimeError("no")


class Friendly:
    def __repr__(self):
        return "friendly!"


@dataclasses.dataclass
class Recursive:
    value: int

    def __repr__(self):
        return pformat(self)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (torch.ones(2, 3), "f32[2,3]"),
        ([torch.ones((), dtype=torch.bfloat16), torch.ones(1, dtype=torch.bool)], "[bf16[], bool[1]]"),
        (np.zeros((4,), dtype=np.uint8), "np.u8[4]"),
        ({"a": (1,), "b": set(), "c": {2: None}}, "{'a': (1,), 'b': set(), 'c': {2: None}}"),
        (Bag(a=1), "Bag(a=1)"),
        (CausalLMOutput(logits=torch.ones(1, 7)), "CausalLMOutput(logits=f32[1,7])"),
        (namedtuple("Point", "x y")(1, 2), "Point(x=1, y=2)"),
        (Box(torch.ones(1), "a"), "Box(value=f32[1], label='a')"),
        (deque([1], maxlen=2), "deque(1, maxlen=2)"),
        (defaultdict(list, a=1), "defaultdict(a=1, .default_factory=list)"),
        ([enum.Enum("Mode", "ON").ON, len, torch.half], "[Mode.ON, len, torch.float16]"),
        ([Hostile(), Friendly()], "[<Hostile: printing it raised RuntimeError>, friendly!]"),
        (Recursive(1), "Recursive(value=1)"),
        ([[1]] * 2, "[#1=[1], #1]"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_text(value, text):
    assert pformat(value) == text


def test_a_dict_subclass_that_holds_itself():
    bag = Bag(x=1)
    bag["me"] = bag
    assert pformat(bag) == "#1=Bag(x=1, me=#1)"


def test_limits():
    assert pformat([*range(1000)], max_items=2) == "[0, 1, ...998 more]"
    assert pformat(nested(5), max_depth=2) == "[[[...]]]"
    assert pformat("a" * 100, max_string=5) == "'aaaa..."


def test_wide_containers_get_a_line_for_each_child():
    tree = {"first": [1, 2], "second": [3, 4]}
    assert pformat(tree, width=24) == "{\n  'first': [1, 2],\n  'second': [3, 4],\n}"
    assert pformat(tree, width=None) == repr(tree)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(50_000),
        lambda: nested(60, lambda inner: [inner, inner]),
        lambda: nested(60, lambda inner: (inner, inner)),
        lambda: nested(60, lambda inner: UserDict(a=inner, b=inner)),
        lambda: nested(60, lambda inner: ValueError(inner, inner)),
        lambda: nested(60, lambda inner: slice(inner, inner)),
        lambda: dict.fromkeys(range(10**6)),
        lambda: ["a" * 10**7, 10**100_000, range(10**18), iter(int, 1), torch.empty(10**12, device="meta")],
        lambda: [torch.nn.LazyLinear(1).weight, Box.__new__(Box), torch.nn.Linear(1, 1)],
    ],
)
def test_size_is_bounded(make):
    assert 0 < len(pformat(make())) < 100_000


def test_an_object_that_holds_a_long_text_is_not_asked_for_its_repr():
    assert pformat([ValueError("short"), ValueError("a" * 10**6)]) == "[ValueError('short'), <ValueError>]"


def test_library_containers_show_their_tensors():
    x, cache = torch.ones(1, 1, 2, 4), DynamicCache()
    cache.update(x, x, 0)
    for value in (cache, BatchEncoding({"ids": x}), TensorDict({"x": x}, [1])):
        assert pformat(value).startswith(type(value).__name__)
        assert "f32[1,1,2,4]" in pformat(value)


def test_names_and_symbolic_sizes():
    assert format_tensor(torch.int64, ["batch", 3]) == "i64[batch,3]"
    assert [*map(format_name, (Hostile, Hostile(), torch))] == ["Hostile", "<Hostile>", "torch"]

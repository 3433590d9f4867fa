"""Traces are filed and found by key, and registered types go through their own functions."""

import threading

import pytest
import torch
from torch import nn

import tracer
from tests.replay import replaying, warm
from tracer import pytree
from tracer.frontend.wrappers import jit_of

X = torch.ones(2, 3)


@pytest.fixture
def register():
    """Registers a type for one test."""
    classes = []

    def add(cls, *functions):
        classes.append(cls)
        pytree.register_pytree_node(cls, *functions) if functions else pytree.register_opaque(cls)

    yield add
    for cls in classes:
        pytree.unregister(cls)


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (lambda x, scale: x * scale, (X,), {"scale": 0.5}),
        (lambda batch: batch["x"] + sum(batch["more"]), ({"x": X, "more": [X + 1, 2]},), {}),
        (lambda pair, mode: pair[0][: pair[1][0]] if mode == "cut" else None, ((X, (1,)), "cut"), {}),
        (lambda layer, x: layer(x), (nn.Tanh(), X), {}),
    ],
)
def test_a_first_trace_that_reads_all_is_filed_under_the_key_of_its_call(function, args, kwargs):
    fast = tracer.jit(function)
    fast(*args, **kwargs)
    assert tracer.last_trace(fast).key == tracer.cache_key(*args, **kwargs)


def test_the_key_leaves_out_what_is_unread_or_varies():
    fast = tracer.jit(lambda batch, scale: batch["x"] * scale)
    for rows in (2, 3):
        fast({"x": torch.ones(rows, 3), "name": f"{rows}.png", "unused": X}, rows / 2)
    assert str(tracer.last_trace(fast).key) == "({'x': f32[batch,3], 'name': ..., 'unused': ...}, float)"


@pytest.mark.parametrize(
    "call",
    [
        lambda number: (X, "a" * number),
        lambda number: (X, [None] * number),
        lambda number: (torch.ones([1] * number), ""),
    ],
    ids=["text", "length", "rank"],
)
def test_among_many_traces_only_the_one_that_fits_is_tried(call):
    fast = tracer.jit(lambda x, extra: x.sum() + len([*extra]))
    for _ in range(4):
        for number in range(48):
            fast(*call(number))
    entries, tried = jit_of(fast).entries(), []
    assert len(entries) == 48
    for entry in entries:
        entry.hit = lambda *arguments, hit=entry.hit: tried.append(1) or hit(*arguments)
    with replaying(fast):
        for number in range(48):
            assert fast(*call(number)) == call(number)[0].sum() + len(call(number)[1])
    assert len(tried) <= 2 * 48  # The last one used, and the one that fits.


def test_one_item_of_a_long_list_is_one_guard():
    table = [float(number) for number in range(200_000)]
    fast = tracer.jit(lambda x: x * table[3])
    warm(fast, X)
    assert [line for line in tracer.last_trace(fast).guards.lines() if "table" in line][1:] == ["table[3]: 3.0"]
    table[4] = 0.0
    with replaying(fast):
        fast(X)


class Guarded:
    """Holds something that only C code can read."""

    rebuilt = 0

    def __init__(self, values, scale=1):
        self.values, self.scale, self.lock = values, scale, threading.Lock()


def test_a_registered_type_is_rebuilt_by_its_own_function(register):
    register(Guarded, lambda box: ([box.values], box.scale), lambda children, scale: Guarded(*children, scale))
    fast = tracer.jit(lambda box: Guarded(box.values * box.scale, box.scale))
    first = warm(fast, Guarded(X, 2))
    with replaying(fast):
        second = fast(Guarded(X + 1, 2))
    assert torch.equal(second.values, (X + 1) * 2) and second.scale == 2 and second.lock is not first.lock


def test_an_attribute_that_a_registration_leaves_out_is_guarded_and_kept(register):
    class Box:
        def __init__(self, values, scale=1):
            self.values, self.scale = values, scale

    register(Box, lambda box: ([box.values], None), lambda children, _: Box(*children))
    fast = tracer.jit(lambda box: Box(box.values * box.scale, box.scale + 1))
    for scale in (2, 2, 2, 3, 3, 3):
        result = fast(Box(X, scale))
        assert torch.equal(result.values, X * scale) and result.scale == scale + 1
    assert tracer.stats(fast).hits == 4


def test_an_unflatten_function_with_an_effect_is_not_run_for_the_program(register, capsys):
    class Box:
        def __init__(self, values):
            self.values = values

    register(Box, lambda box: ([box.values], None), lambda children, _: print("rebuilt") or Box(*children))
    fast = tracer.jit(lambda x: Box(x + 1))
    assert torch.equal(warm(fast, X).values, X + 1)
    assert tracer.stats(fast).hits == 2 and not capsys.readouterr().out


def test_an_opaque_type_goes_by_reference(register):
    register(Guarded)
    fast, box = tracer.jit(lambda x, box: (x * box.scale, box)), Guarded(X, 2)
    assert warm(fast, X, box)[1] is box
    box.scale = 3
    assert torch.equal(fast(X, box)[0], X * 3)
    other = Guarded(X, 3)
    assert fast(X, other)[1] is other

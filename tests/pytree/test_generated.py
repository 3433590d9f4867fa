"""Generated code agrees with the walk, and there is a bounded amount of it."""

import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.pytree.corpus import TREES, Bag, nested, seeded, trees, warm
from tracer import pytree
from tracer.pytree import recurring, registry
from tracer.pytree.generate import generate_build, generate_match
from tracer.pytree.spec import assemble
from tracer.pytree.walk import walk


def walked(tree):
    leaves, shape, contexts = walk(tree, registry.current())
    return leaves, assemble(shape, contexts)


@pytest.fixture(autouse=True)
def fresh_cache():
    recurring.clear()


@seeded
@given(trees, trees, st.sampled_from([1, 20, 130]))
def test_generated_code_agrees_with_the_walk(tree, other, copies):
    for subject in (tree, {"all": [tree] * copies, "last": other}):
        subject = walked(subject)[1].unflatten(range(len(walked(subject)[0])))
        leaves, spec = walked(subject)
        match, build = generate_match(spec._shape, registry.current(), pytree.TreeSpec), generate_build(spec._shape)
        assert match(subject) == (leaves, spec)
        assert repr(build(leaves, spec._contexts)) == repr(subject)
        for stranger in (other, {"all": [*[tree] * (copies - 1), other], "last": other}):
            assert match(stranger) in (None, walked(stranger))


@pytest.mark.parametrize("name", TREES)
def test_a_recurring_shape_gets_code(name):
    shape = warm(TREES[name])._shape
    assert shape.build is not None
    assert shape.match(TREES[name]) == walked(TREES[name])


def test_keys_are_those_of_the_tree_at_hand():
    warm({1: 0, "b": 0})
    assert repr(pytree.tree_map(str, {True: 1, "b": 2})) == "{True: '1', 'b': '2'}"
    assert [*pytree.tree_map(str, {"b": 1, 1: 2}).items()] == [("b", "1"), (1, "2")]
    assert pytree.tree_map(max, {1: 0, "b": 0}, {"b": 2, 1: 3}) == {1: 3, "b": 2}


def test_parameters_as_keys_match_by_identity():
    weight, bias = torch.zeros(2), torch.zeros(2)
    warm({weight: 1, bias: 2})
    assert [*pytree.tree_map(max, {weight: 1, bias: 2}, {bias: 4, weight: 3}).values()] == [3, 4]
    with pytest.raises(ValueError, match="keys mismatch"):
        pytree.tree_map(max, {weight: 1}, {bias: 1})


def test_a_reordered_ordered_dict_is_read_in_its_new_order():
    tree = OrderedDict(a=1, b=2)
    warm(tree)
    tree.move_to_end("a")
    assert pytree.tree_leaves(tree) == [2, 1]


def test_a_leaf_that_became_a_container_or_the_reverse_is_noticed():
    warm([0, {"a": 0}])
    assert pytree.tree_leaves([[1, 2], {"a": 3}]) == [1, 2, 3]
    assert pytree.tree_leaves([1, Bag(a=3)]) == [1, Bag(a=3)]


def test_results_share_nothing_with_earlier_ones():
    spec, leaves = warm([0] * 20), [*range(20)]
    assert pytree.tree_unflatten(leaves, spec) is not leaves
    assert pytree.tree_leaves(leaves) is not leaves


def test_a_shape_too_deep_for_code_still_works():
    tree = nested(300)
    assert warm(tree).unflatten([0]) == tree


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(recurring, "MAX_SHAPES", 8)
    monkeypatch.setattr(recurring, "MAX_COUNTED", 16)
    for width in range(60):
        warm([0] * width)
        assert len(recurring.cache.shapes) <= 8
        assert len(recurring.cache.counts) <= 17
    recurring.clear()


def test_threads_get_right_results_while_types_are_registered():
    def work(width):
        for turn in range(150):
            own = type("Own", (dict,), {})
            tree = [{"a": turn}] * width
            assert pytree.tree_map(abs, tree) == tree
            if turn % 50 == 0:
                warm([own(a=1)])
                pytree.register_model_output(own)
                assert pytree.tree_leaves([own(a=1)]) == [1]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert len([*pool.map(work, range(1, 5))]) == 4
    finally:
        sys.setswitchinterval(interval)

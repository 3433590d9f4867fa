"""Deep and large trees."""

import itertools
import pickle
import tracemalloc

import pytest

import tracer
from tests.pytree.corpus import Box, nested
from tracer import pytree
from tracer.pytree import walk
from tracer.pytree.limits import MAX_DEPTH, MAX_NODES


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"k": inner}], ids=["list", "dict"])
def test_every_operation_works_at_the_depth_limit(wrap):
    tree = nested(MAX_DEPTH, wrap)
    leaves, spec = pytree.tree_flatten(tree)
    assert leaves == [*pytree.tree_iter(tree)] == [0]
    assert pytree.tree_leaves(pytree.tree_map(lambda a, b: a + b + 1, tree, tree)) == [1]
    assert pytree.tree_equal(tree, spec.unflatten([0]))
    assert len(spec.paths()[0]) == len(pytree.tree_leaves_with_path(tree)[0][0]) == MAX_DEPTH
    assert hash(pickle.loads(pickle.dumps(spec))) == hash(spec)
    assert pytree.treespec_loads(pytree.treespec_dumps(spec)) == spec
    assert spec.child(0).num_nodes == MAX_DEPTH
    assert repr(spec).count("*") == pytree.treespec_pprint(spec).count("*") == 1
    assert len(spec._repr_html_()) < 20_000
    assert pytree.tree_equal(pytree.unflatten_keys(pytree.flatten_keys(tree), treespec=spec), tree)
    assert pytree.broadcast_prefix(7, tree) == [7]
    assert tracer.cache_key(tree) == tracer.cache_key(nested(MAX_DEPTH, wrap))


def test_one_level_more_is_a_clear_error():
    for operation in (pytree.tree_flatten, lambda tree: pytree.tree_all(bool, tree), tracer.cache_key):
        with pytest.raises(pytree.TreeLimitError, match="depth limit of 10,000"):
            operation(nested(MAX_DEPTH + 1))


def test_a_deep_mismatch_has_a_short_message():
    with pytest.raises(ValueError, match="mismatch") as caught:
        pytree.tree_map(max, nested(5000), nested(4999))
    assert len(str(caught.value)) < 300


def test_too_many_nodes_is_a_clear_error():
    with pytest.raises(pytree.TreeLimitError, match="10,000,000 nodes.*keep_shared"):
        pytree.tree_flatten([[0] * 10**6] * 11)


def test_doubling_is_refused_long_before_the_limit_is_reached():
    opened = itertools.count()

    def flatten(box):
        next(opened)
        return [box.value, box.label], None

    pytree.register_pytree_node(Box, flatten, lambda children, _: Box(*children))
    with pytest.raises(pytree.TreeLimitError, match="10,000,000 nodes"):
        pytree.tree_flatten(nested(60, lambda inner: Box(inner, inner)))
    assert next(opened) < MAX_NODES // 20


def test_sharing_and_loops_count_as_they_are_read(monkeypatch):
    monkeypatch.setattr(walk, "_SHARING_CHECK_AFTER", 100)
    tree = []
    tree.append(nested(10, lambda inner: [inner, tree, (inner,)]))
    num_nodes = pytree.tree_structure(tree).num_nodes
    monkeypatch.setattr(walk, "MAX_NODES", num_nodes)
    assert pytree.tree_structure(tree).num_nodes == num_nodes
    monkeypatch.setattr(walk, "MAX_NODES", num_nodes - 1)
    with pytest.raises(pytree.TreeLimitError):
        pytree.tree_structure(tree)


@pytest.mark.slow
def test_doubling_is_refused_under_is_leaf():
    with pytest.raises(pytree.TreeLimitError, match="10,000,000 nodes"):
        pytree.tree_flatten(nested(60, lambda inner: [inner, inner]), is_leaf=callable)


@pytest.mark.slow
def test_memory_is_linear_up_to_a_million_leaves():
    def peak(leaves):
        tree = [{"a": 0, "b": (0, 0, 0)}] * (leaves // 4)
        tracemalloc.start()
        try:
            pytree.tree_map(abs, tree)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10**6) < 12 * peak(10**5)

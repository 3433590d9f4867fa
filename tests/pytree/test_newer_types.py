"""`frozendict` and `sentinel`, from Python 3.15, in trees, in print and in keys."""

import pickle
import sys

import pytest
import torch

import tracer
from tracer import pytree
from tracer.pretty import pformat
from tracer.python_versions import FrozenDict, Sentinel

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="they came with Python 3.15")


def test_a_frozendict_is_a_node_that_keeps_its_order():
    tree = [FrozenDict(b=1, a=FrozenDict({2: [3]})), FrozenDict()]
    for _ in range(100):  # Often enough for generated code.
        leaves, spec = pytree.tree_flatten(tree)
        assert leaves == [1, 3] and repr(pytree.tree_unflatten(leaves, spec)) == repr(tree)
    assert pytree.tree_map(str, tree) == [FrozenDict(b="1", a=FrozenDict({2: ["3"]})), FrozenDict()]
    assert [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(tree)] == ["[0]['b']", "[0]['a'][2][0]"]
    assert pytree.treespec_loads(pytree.treespec_dumps(spec)) == spec == pickle.loads(pickle.dumps(spec))
    assert pytree.tree_structure(FrozenDict(a=1)) != pytree.tree_structure({"a": 1})


def test_a_dict_stands_for_a_frozendict_in_a_second_tree():
    summed = pytree.tree_map(int.__add__, FrozenDict(a=1, b=2), {"b": 20, "a": 10})
    assert repr(summed) == "frozendict({'a': 11, 'b': 22})"


def test_a_loop_through_a_frozendict_is_rebuilt():
    tree = FrozenDict(items=[1])
    tree["items"].append(tree)
    rebuilt = pytree.tree_map(str, tree)
    assert type(rebuilt) is FrozenDict and rebuilt["items"][0] == "1" and rebuilt["items"][1] is rebuilt


def test_they_print_as_they_are_written():
    missing = Sentinel("MISSING")
    assert pformat(FrozenDict(x=torch.ones(2), y=missing)) == "frozendict(x=f32[2], y=MISSING)"
    assert pformat(FrozenDict({1: 2})) == "frozendict(1: 2)"
    assert pytree.tree_flatten([missing], strict=True)[0] == [missing]


def test_a_frozendict_counts_by_what_it_holds_and_a_sentinel_by_identity():
    key, missing = tracer.cache_key, Sentinel("MISSING")
    assert key(FrozenDict(x=torch.ones(2))) == key(FrozenDict(x=torch.zeros(2))) != key({"x": torch.ones(2)})
    assert key(FrozenDict(a=1)) != key(FrozenDict(a=1.0))
    assert key(missing) == key(missing) != key(Sentinel("MISSING"))

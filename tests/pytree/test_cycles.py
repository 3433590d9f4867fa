"""Containers that hold themselves, that are shared, or that make their children on demand."""

import pickle
from collections import OrderedDict, defaultdict, deque

import pytest
from hypothesis import given

import tracer
from tests.pytree.corpus import Box, Pair, graphs, nested, seeded
from tracer import pytree


def looped(leaf=1):
    tree = {"x": leaf, "items": [leaf]}
    tree["items"].append(tree)
    return tree


@seeded
@given(graphs())
def test_every_operation_ends_and_keeps_the_loops(graph):
    for keep_shared in (False, True):
        leaves, spec = pytree.tree_flatten(graph, keep_shared=keep_shared)
        rebuilt = spec.unflatten(leaves)
        assert pytree.tree_flatten(rebuilt, keep_shared=keep_shared) == (leaves, spec)
        assert spec.flatten_up_to(rebuilt) == leaves
        assert [pytree.key_get(graph, path) for path in spec.paths()] == leaves
        assert pytree.treespec_loads(pytree.treespec_dumps(spec)) == spec == pickle.loads(pickle.dumps(spec))
        assert pytree.TreeSpec(spec.type, spec.context, spec.children()) == spec
        assert repr(spec).count("*") == pytree.treespec_pprint(spec).count("*") == len(leaves)
        assert pytree.tree_equal(graph, rebuilt)
    assert tracer.cache_key(rebuilt) == tracer.cache_key(graph)
    assert tracer.pformat(rebuilt) == tracer.pformat(graph)


def test_map_gives_the_same_loop():
    result = pytree.tree_map(lambda a, b: a + b, looped(1), looped(2))
    assert result["x"] == result["items"][0] == 3
    assert result["items"][1] is result


@pytest.mark.parametrize("make", [dict, OrderedDict, lambda: defaultdict(list)])
def test_a_mapping_holds_itself(make):
    tree = make()
    tree.update(me=tree, x=1)
    result = pytree.tree_map(str, tree)
    assert (type(result), [*result], result["x"]) == (type(tree), ["me", "x"], "1")
    assert result["me"] is result
    assert getattr(result, "default_factory", None) is getattr(tree, "default_factory", None)


def test_loops_through_a_deque_a_tuple_and_a_dataclass():
    window = deque([1], maxlen=3)
    box = Box(2)
    pair = Pair(window, (box,))
    window.extend([pair, window])
    box.label = box
    result = pytree.tree_map(str, pair)
    assert result.first[1] is result
    assert result.first[2] is result.first
    assert result.second[0].label is result.second[0]
    assert (result.first[0], result.first.maxlen, result.second[0].value) == ("1", 3, "2")


def test_reading_a_loop():
    assert [*pytree.tree_iter(looped())] == [1, 1]
    assert pytree.tree_all(bool, looped())
    assert pytree.flatten_keys(looped()) == {"x": 1, "items.0": 1}
    assert pytree.treespec_pprint(pytree.tree_structure(looped())) == "#1={'x': *, 'items': [*, #1]}"
    assert not pytree.tree_equal(looped(1), looped(2))
    assert pytree.broadcast_prefix({"x": "a", "items": "b"}, looped()) == ["a", "b"]


def test_a_loop_does_not_match_its_unrolling():
    with pytest.raises(ValueError, match=r"the very object at tree\. It is at tree\['items'\]\[1\]"):
        pytree.tree_map(max, looped(), {"x": 1, "items": [1, looped()]})


def test_part_of_a_loop_cannot_be_rebuilt_or_stored():
    part = pytree.tree_structure(looped()).child(1)
    for use in (lambda: part.unflatten([1]), lambda: pytree.treespec_dumps(part)):
        with pytest.raises(ValueError, match="spec of the whole tree"):
            use()


def test_shared_containers_are_expanded_unless_kept():
    tree = [[1]] * 2
    expanded, kept = pytree.tree_map(str, tree), pytree.tree_map(str, tree, keep_shared=True)
    assert expanded == kept == [["1"], ["1"]]
    assert expanded[0] is not expanded[1]
    assert kept[0] is kept[1]


@pytest.mark.parametrize("cls", [list, tuple])
def test_keep_shared_reads_doubling_in_linear_time(cls):
    tree = nested(60, lambda inner: cls([inner, inner]))
    assert pytree.tree_structure(tree, keep_shared=True).num_nodes < 200


def test_a_shared_tuple_is_kept():
    pair = (object(), object())
    leaves, spec = pytree.tree_flatten([pair, pair], keep_shared=True)
    first, second = spec.unflatten(leaves)
    assert len(leaves) == 2
    assert first is second


class Countdown:
    def __init__(self, steps):
        self.steps = steps


def register_countdown():
    def flatten(node):
        return ([[node.steps, Countdown(node.steps - 1)] for _ in range(2)] if node.steps else []), None

    pytree.register_pytree_node(Countdown, flatten, lambda children, _: children)


@pytest.mark.parametrize("keep_shared", [False, True])
def test_fresh_children_are_not_taken_for_a_loop(keep_shared):
    register_countdown()
    assert len(pytree.tree_flatten(Countdown(8), keep_shared=keep_shared)[0]) == 2**9 - 2


def test_endless_children_are_not_followed_for_ever():
    register_countdown()
    with pytest.raises(pytree.TreeLimitError, match="Countdown"):
        pytree.tree_flatten(Countdown(-1))


def test_a_loop_that_cannot_be_closed_says_so():
    pytree.register_pytree_node(Countdown, lambda node: ([node], None), lambda children, _: children)
    with pytest.raises(ValueError, match="Countdown that holds itself"):
        pytree.tree_map(str, Countdown(0))

"""Changing the import is the whole migration."""

import inspect
import pickle
from collections import OrderedDict, defaultdict, deque, namedtuple

import pytest
import torch.utils._pytree as torch_pytree
from hypothesis import given

from tests.pytree.corpus import TREES, Box, Pair, seeded, trees, warm
from tracer import pytree

FUNCTIONS = [
    name
    for name, value in vars(torch_pytree).items()
    if inspect.isfunction(inspect.unwrap(value) if callable(value) else value)
    and value.__module__ == torch_pytree.__name__
    and not (name.startswith("_") or hasattr(value, "__deprecated__") or name == "enum_object_hook")
]


def test_has_every_public_name():
    assert {*torch_pytree.__all__, *FUNCTIONS} <= {*pytree.__all__} <= {*vars(pytree)}


def test_leaf_spec():
    leaf, pair = pytree.LeafSpec(), pytree.tree_structure((0, []))
    made_elsewhere = pytree.tree_structure(0), warm(0), pair.child(0), pickle.loads(pickle.dumps(leaf))
    for spec in (leaf, pytree.treespec_loads(pytree.treespec_dumps(leaf)), *made_elsewhere):
        assert isinstance(spec, pytree.LeafSpec)
        assert (spec, hash(spec), repr(spec)) == (leaf, hash(leaf), "*")
    assert not any(isinstance(other, pytree.LeafSpec) for other in (pair, pair.child(1), None))
    assert pytree.TreeSpec(tuple, None, [leaf, pair.child(1)]) == pair
    assert pytree.tree_unflatten([7], leaf) == 7


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature_starts_with_torchs(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(getattr(library, name)).parameters.values()]
        for library in (pytree, torch_pytree)
    )
    assert ours[: len(theirs)] == theirs
    assert all(default is not inspect.Parameter.empty for _, _, default in ours[len(theirs) :])


def described(spec):
    counts = spec.num_nodes, spec.num_leaves, spec.num_children, spec.is_leaf()
    return spec.type, spec.context, counts, [described(child) for child in spec.children()]


def observations(library, tree, is_leaf=None):
    leaves, spec = library.tree_flatten(tree, is_leaf)
    visited = []
    return {
        "flatten": (leaves, described(spec), repr(spec), library.treespec_pprint(spec)),
        "leaves": (library.tree_leaves(tree, is_leaf), [*library.tree_iter(tree, is_leaf)]),
        "arguments": library.arg_tree_leaves(tree, 1, key=tree),
        "is_leaf": library.tree_is_leaf(tree, is_leaf),
        "unflatten": repr((library.tree_unflatten(iter(leaves), spec), library.tree_unflatten(spec, leaves))),
        "paths": library.tree_leaves_with_path(tree, is_leaf),
        "map": repr(library.tree_map(lambda a, b: [a, b], tree, tree, is_leaf=is_leaf)),
        "map_": (library.tree_map_(visited.append, tree, is_leaf=is_leaf) is tree, visited),
        "with_path": repr(library.tree_map_with_path(lambda at, _: library.keystr(at), tree, is_leaf=is_leaf)),
        "only": repr(library.tree_map_only(int | float, str, tree, is_leaf)),
        "only_": library.tree_map_only_(lambda leaf: leaf == 1, visited.append, tree, is_leaf) is tree,
        "all": (library.tree_all(bool, tree, is_leaf), library.tree_all_only(int, bool, tree, is_leaf)),
        "any": (library.tree_any(bool, tree, is_leaf), library.tree_any_only((str, int), bool, tree, is_leaf)),
    }


@pytest.mark.parametrize("is_leaf", [None, lambda node: type(node) is tuple], ids=["all", "is_leaf"])
@pytest.mark.parametrize("name", TREES)
def test_corpus_agrees_with_torch_before_and_after_it_recurs(name, is_leaf):
    expected = observations(torch_pytree, TREES[name], is_leaf)
    assert observations(pytree, TREES[name], is_leaf) == expected
    warm(TREES[name])
    assert observations(pytree, TREES[name], is_leaf) == expected


@seeded
@given(trees)
def test_any_tree_agrees_with_torch(tree):
    assert observations(pytree, tree) == observations(torch_pytree, tree)


def up_to(library, prefix, tree):
    try:
        return library.tree_structure(prefix).flatten_up_to(tree)
    except ValueError as error:
        return str(error).partition("mismatch")[0]


@seeded
@given(trees, trees)
def test_prefixes_and_equality_agree_with_torch(one, other):
    for tree in (other, pytree.tree_map(lambda _: other, one)):
        assert up_to(pytree, one, tree) == up_to(torch_pytree, one, tree)
        ours, theirs = (lib.tree_structure(one) == lib.tree_structure(tree) for lib in (pytree, torch_pytree))
        assert ours == theirs


@seeded
@given(trees)
def test_equal_specs_hash_alike(tree):
    spec = pytree.tree_structure(tree)
    reassembled = pytree.TreeSpec(spec.type, spec.context, spec.children())
    for twin in (pytree.tree_structure(pytree.tree_map(str, tree)), pickle.loads(pickle.dumps(spec)), reassembled):
        assert twin == spec
        assert hash(twin) == hash(spec)


def test_standard_dicts_and_deques_stand_for_one_another():
    prefix = {"a": 0, "b": deque([0], maxlen=1)}
    warm(prefix)
    for cls in (dict, OrderedDict, lambda **items: defaultdict(list, items)):
        assert pytree.tree_structure(prefix).flatten_up_to(cls(b=deque([[2]]), a=1)) == [1, [2]]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": [0, [0]]}, r"Node type mismatch; expected .*Pair.*list.* at tree\['x'\]\[1\]"),
        ({"x": [0]}, r"arity mismatch; expected 2, but got 1. It is at tree\['x'\]\."),
        ({"y": 0}, r"missing key\(s\): \['x'\]; extra key\(s\): \['y'\]"),
        ({"x": [0, namedtuple("Pair", "first second")(0, 0)]}, r"context mismatch.* at tree\['x'\]\[1\]"),
        ({"x": [0, Pair(0, Box(None, 1))]}, r"context mismatch.* at tree\['x'\]\[1\]\.second"),
    ],
)
def test_mismatch_is_reported_by_path(other, message):
    with pytest.raises(ValueError, match=message):
        pytree.tree_map(max, {"x": [0, Pair(0, Box(0))]}, other)


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (ValueError, lambda library: library.tree_unflatten([1], library.tree_structure((1, 2)))),
        (ValueError, lambda library: library.tree_unflatten([], library.treespec_leaf())),
        (TypeError, lambda library: library.tree_unflatten([1], [1])),
        (TypeError, lambda library: library.map_only(3)),
        (TypeError, lambda library: library.treespec_dumps("spec")),
        (TypeError, lambda library: library.register_constant(type("Plain", (), {}))),
        (ValueError, lambda library: library.treespec_tuple([1])),
        (ValueError, lambda library: library.treespec_dict(a=1)),
        (ValueError, lambda library: library.register_pytree_node(list, list, list)),
        (ValueError, lambda library: library.register_dataclass(type("Plain", (), {}))),
        (IndexError, lambda library: library.tree_structure([1]).child(1)),
        (IndexError, lambda library: library.treespec_leaf().child(0)),
    ],
)
@pytest.mark.parametrize("library", [pytree, torch_pytree], ids=["tracer", "torch"])
def test_exception_types(library, error, misuse):
    with pytest.raises(error):
        misuse(library)


def test_specs_are_assembled_and_torchs_are_accepted():
    leaf, tree = pytree.treespec_leaf(), {"a": (1, 2), "b": 3}
    assert pytree.treespec_dict({"a": pytree.treespec_tuple([leaf, leaf])}, b=leaf) == pytree.tree_structure(tree)
    assert pytree.tree_unflatten(*torch_pytree.tree_flatten(tree)) == tree


def test_classes_of_one_name_give_different_specs():
    one, other = (namedtuple("Config", "x")(1) for _ in range(2))
    assert pytree.tree_structure(one) != pytree.tree_structure(other)


def test_map_only_keeps_the_name_of_the_function():
    doubled = pytree.map_only(int)(lambda leaf: 2 * leaf)
    assert (doubled(2), doubled("a"), pytree.map_only(int)(abs).__name__) == (4, "a", "abs")


def test_any_opens_no_container_after_its_answer():
    seen = []
    assert pytree.tree_any(bool, [1, [2]], is_leaf=lambda node: seen.append(node))
    assert 2 not in seen

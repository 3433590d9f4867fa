"""What torch's pytree lacks: equality, dotted names, reduce, transpose, broadcast and HTML."""

import math
import operator
import re

import numpy as np
import pytest
import torch

from tests.pytree.corpus import TREES, Bag, Box, Pair, nested
from tracer import pytree

DISTINCT = [
    lambda: torch.tensor([1.0, math.nan]),
    lambda: torch.tensor([1.0, 2.0]),
    lambda: torch.tensor([1.0, 2.0], dtype=torch.float64),
    lambda: torch.tensor([[1.0, 2.0]]),
    lambda: torch.tensor([1.0, 2.0]).to_sparse(),
    lambda: torch.empty(2, device="meta"),
    lambda: np.array([1.0, math.nan]),
    lambda: np.array(["a", "b"]),
    lambda: np.array([None, 1], dtype=object),
    lambda: float("nan"),
    lambda: [1.0, 2.0],
    lambda: {"a": 1, "b": 2},
    lambda: {"b": 2, "a": 1},
    lambda: Bag(a=1, b=2),
]


def test_tree_equal():
    for one in DISTINCT:
        assert [other for other in DISTINCT if pytree.tree_equal([one()], [other()])] == [one]


def test_a_leaf_that_cannot_be_compared_is_named():
    with pytest.raises(TypeError, match=r"tree\[0\] is a Bag"):
        pytree.tree_equal([Bag(a=torch.ones(2))], [Bag(a=torch.ones(2))])


def test_dotted_names():
    tree = {"layers": [Box(1, 2)], "head": {"w": 3}, "none": {}}
    flat = pytree.flatten_keys(tree)
    assert flat == {"layers.0.value": 1, "layers.0.label": 2, "head.w": 3}
    assert pytree.unflatten_keys(flat) == {"layers": {"0": {"value": 1, "label": 2}}, "head": {"w": 3}}
    assert pytree.unflatten_keys(dict(reversed(flat.items())), treespec=pytree.tree_structure(tree)) == tree
    assert pytree.flatten_keys({"a.b": 1, "a": {"b": 2}}, sep="/") == {"a.b": 1, "a/b": 2}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: pytree.flatten_keys({"a.b": 1, "a": {"b": 2}}), r"tree\['a.b'\] and tree\['a'\]\['b'\] collide"),
        (lambda: pytree.flatten_keys({1: 1, "1": 2}), "collide"),
        (lambda: pytree.unflatten_keys({"a": {}, "a.b": 2}), "'a' and 'a.b' collide"),
        (lambda: pytree.unflatten_keys({"a.b.c": 2, "a.b": 1}), "'a.b' and 'a.b.c' collide"),
        (lambda: pytree.unflatten_keys({}, treespec=pytree.tree_structure({"a": 1})), "'a' is missing"),
        (lambda: pytree.unflatten_keys({"a": 1}, treespec=pytree.tree_structure({})), "'a' is not in the spec"),
        (lambda: pytree.flatten_keys({}, sep=""), "sep must be"),
        (lambda: pytree.tree_flatten_one_level(1), "is a leaf"),
        (lambda: pytree.tree_broadcast_prefix([1, [2]], [1, 2]), r"at tree\[1\]"),
        (lambda: pytree.tree_transpose(pytree.tree_structure([0, 0]), None, [(1, 2), (3,)]), r"at tree\[1\]"),
        (lambda: pytree.tree_transpose(pytree.tree_structure([]), None, []), "Pass inner_treespec"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()


def test_reduce():
    assert pytree.tree_reduce(operator.sub, {"a": 10, "b": [1, 2]}) == 7
    assert pytree.tree_reduce(operator.add, [], None) is None
    with pytest.raises(TypeError, match="initial"):
        pytree.tree_reduce(operator.add, [])


def test_transpose():
    rows, outer = [{"a": 1, "b": (2,)}, {"b": (4,), "a": 3}], pytree.tree_structure([0, 0])
    assert pytree.tree_transpose(outer, None, rows) == {"a": [1, 3], "b": ([2, 4],)}
    assert pytree.tree_transpose(outer, pytree.tree_structure({"a": 0, "b": 0}), rows)["b"] == [(2,), (4,)]
    assert pytree.tree_transpose(pytree.tree_structure([]), pytree.tree_structure((0, 0)), []) == ([], [])


def test_broadcast_follows_the_order_of_the_full_tree():
    prefix, full = {"a": 1, "b": [2, 3], "c": 4}, {"b": [(0, 0), 0], "c": [], "a": Pair(0, 0)}
    assert pytree.broadcast_prefix(prefix, full) == [2, 2, 3, 1, 1]
    assert pytree.tree_broadcast_prefix(prefix, full) == {"b": [(2, 2), 3], "c": [], "a": Pair(1, 1)}


def test_one_level():
    children, spec = pytree.tree_flatten_one_level({"a": [1], "b": 2})
    assert (children, spec) == ([[1], 2], pytree.tree_structure({"a": 0, "b": 0}))


@pytest.mark.parametrize("name", TREES)
def test_paths_of_a_spec_are_those_of_its_tree(name):
    located, spec = pytree.tree_flatten_with_path(TREES[name])
    assert spec.paths() == [path for path, _ in located]


def test_html_folds_escapes_and_takes_the_colours_of_the_page():
    tree = {"<script>": [1, type("<b>", (Pair,), {})(1, 2)]}
    tree["me"] = tree
    html = pytree.tree_structure(tree)._repr_html_()
    assert html.count("<details") == html.count("</details>") == 3
    assert {*re.findall(r"<(\w+)", html)} == {"div", "details", "summary", "b", "span"}
    assert all(text in html for text in ("&lt;script&gt;", "&lt;b&gt;", ".first", "#1="))
    assert re.findall(r"color:(\w+)", html) == ["inherit"]


def test_html_is_bounded():
    for tree in ([0] * 50_000, nested(14, lambda inner: [inner, inner]), {"k" * 10**6: 0}):
        html = pytree.tree_structure(tree)._repr_html_()
        assert len(html) < 300_000
        assert "..." in html

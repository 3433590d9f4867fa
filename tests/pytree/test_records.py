"""Like records, read and rebuilt by columns, agree with the node-by-node walk and with torch."""

import pickle

import pytest
import torch.utils._pytree as torch_pytree
from hypothesis import given
from hypothesis import strategies as st

from tests.pytree.corpus import Bag, Box, Pair, nested, seeded, trees, warm
from tracer import pytree
from tracer.pytree import registry, walk
from tracer.pytree.limits import MAX_DEPTH
from tracer.pytree.records import MAX_FIELDS, MAX_RECORD_DEPTH, MIN_RECORDS

COUNT = MIN_RECORDS + 2
LIKE = {
    "dicts": lambda n: {"id": n, "span": (n, [n]), "last": "a"},
    "keys that differ": lambda n: {n: 0, f"k{n}": 1},
    "keys that are equal": lambda n: {[1, True, 1.0][n % 3]: n},
    "ragged": lambda n: {"id": n, "tokens": [*range(n % 5)], "mid": (n,), "tags": dict.fromkeys(range(n % 3)), "z": n},
    "ragged records": lambda n: (n,) * (n % 4),
    "wide rows": lambda n: [[*range(n, n + 40)], n],
    "wide and nested": lambda n: [(n, column) for column in range(40)],
    "no leaves": lambda n: [(), {}, [[]]],
    "registered": lambda n: Box(Pair(n, Bag(a=n)), "label"),
    "deepest": lambda n: nested(MAX_RECORD_DEPTH),
}
UNLIKE = {
    "one more level": lambda n: {"a": [n] if n == COUNT - 1 else n},
    "another type": lambda n: [n] if n == 20 else (n,),
    "a leaf among them": lambda n: n if n == 7 else [n],
    "ragged and nested": lambda n: [(n,)] * (n % 3),
    "a field that is None": lambda n: Box([n], "label" if n % 2 else None),
    "too deep": lambda n: nested(MAX_RECORD_DEPTH + 1),
    "too large": lambda n: [(n,)] * MAX_FIELDS,
}


def check(tree):
    leaves, shape, _ = walk.walk(tree, registry.current())
    expected_leaves, expected = pytree.tree_flatten(tree, is_leaf=lambda _: False)
    numbers = [*range(len(leaves))]
    rebuilt = repr(torch_pytree.tree_unflatten(numbers, torch_pytree.tree_structure(tree)))
    assert leaves == expected_leaves
    assert shape.same_structure(expected._shape)
    for spec in (pytree.tree_structure(tree), warm(tree), pickle.loads(pickle.dumps(expected))):
        assert spec == expected
        assert repr(spec.unflatten(numbers)) == rebuilt


@pytest.mark.parametrize("name", [*LIKE, *UNLIKE])
def test_records_between_other_nodes(name):
    records = [(LIKE | UNLIKE)[name](n) for n in range(COUNT)]
    tree = (0, {"all": records, "next": 1, "keyed": dict(enumerate(records))}, [2], tuple(records), 3)
    check(tree)
    assert (0 in walk.walk(records, registry.current())[1].records) == (name in LIKE)


@seeded
@given(trees, trees, st.integers(0, COUNT))
def test_any_record_with_one_stranger(record, stranger, place):
    records = [record] * COUNT
    records[place : place + 1] = [stranger] if place < COUNT else []
    tree = [stranger, records, 0]
    leaves, spec = pytree.tree_flatten(tree)
    assert (leaves, spec) == pytree.tree_flatten(tree, is_leaf=lambda _: False)
    numbers = [*range(len(leaves))]
    assert repr(spec.unflatten(numbers)) == repr(
        torch_pytree.tree_unflatten(numbers, torch_pytree.tree_structure(tree))
    )


def test_rebuilt_records_are_distinct_objects():
    rebuilt = pytree.tree_map(abs, [{"a": [], "b": {}}] * COUNT)
    assert len({id(part) for record in rebuilt for part in (record, *record.values())}) == 3 * COUNT


def test_records_that_hold_their_list_or_themselves():
    children, selves = [], [[n] for n in range(COUNT)]
    children += [{"id": n, "parent": children} for n in range(COUNT)]
    for record in selves:
        record.append(record)
    children, selves, plain = pytree.tree_map(str, (children, selves, [(n,) for n in range(COUNT)]))
    assert all(record["parent"] is children for record in children)
    assert all(record[1] is record for record in selves)
    assert plain == [(str(n),) for n in range(COUNT)]


def test_limits_hold_for_records():
    with pytest.raises(pytree.TreeLimitError, match="10,000,000 nodes"):
        pytree.tree_flatten([[0] * 10**6] * COUNT)
    for depth in range(MAX_DEPTH - MAX_RECORD_DEPTH - 2, MAX_DEPTH - MAX_RECORD_DEPTH + 1):
        tree = [nested(MAX_RECORD_DEPTH)] * COUNT
        for _ in range(depth):
            tree = [tree]
        if depth + 1 + MAX_RECORD_DEPTH <= MAX_DEPTH:
            assert len(pytree.tree_leaves(tree)) == COUNT
        else:
            with pytest.raises(pytree.TreeLimitError, match="depth limit"):
                pytree.tree_leaves(tree)

"""Making types nodes, keeping them leaves, and undoing it."""

import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.utils._pytree as torch_pytree

import tracer
from tests.pytree.corpus import Bag, Box, Colour, warm
from tracer import pytree


@pytest.fixture
def cell():
    @dataclasses.dataclass
    class Cell:
        value: object

    return Cell


def register(library, cls):
    library.register_pytree_node(cls, lambda node: ((node.value,), None), lambda children, _: cls(*children))


def test_each_change_takes_effect_at_once(cell):
    tree = [cell(1)]
    warm(tree)
    register(torch_pytree, cell)
    assert pytree.tree_leaves(tree) == [1]
    warm(tree)
    key = tracer.cache_key(tree)
    pytree.register_opaque(cell)
    assert pytree.tree_leaves(tree) == tree
    assert tracer.cache_key(tree) != key
    warm(tree)
    pytree.unregister(cell)
    assert pytree.tree_leaves(tree) == [1]


def test_registering_here_overrides_torch_and_leaves_it_alone(cell):
    before = dict(torch_pytree.SUPPORTED_NODES)
    register(pytree, cell)
    register(pytree, Box)
    assert pytree.tree_leaves([cell(1), Box(2, 3)]) == [1, 2]
    assert torch_pytree.SUPPORTED_NODES == before
    assert {cell, Box, list} <= {*pytree.SUPPORTED_NODES}
    assert pytree.SUPPORTED_NODES[dict].flatten_with_keys_fn({"a": 1}) == ([(pytree.MappingKey("a"), 1)], ["a"])


def test_misuse_is_refused(cell):
    with pytest.raises(ValueError, match="nothing to undo"):
        pytree.unregister(cell)
    with pytest.raises(ValueError, match="both to_dumpable_context and from_dumpable_context"):
        pytree.register_pytree_node(cell, id, id, to_dumpable_context=id)
    with pytest.raises(TypeError, match="Only a class"):
        pytree.register_opaque(cell(1))
    with pytest.raises(TypeError, match="tree_flatten"):
        pytree.register_pytree_node_class(cell)
    with pytest.raises(TypeError, match="not a namedtuple"):
        pytree.register_namedtuple(cell)
    register(pytree, cell)
    with pytest.raises(ValueError, match="already registered.*unregister"):
        register(pytree, cell)


def test_paths_need_keys_as_in_torch(cell):
    register(pytree, cell)
    with pytest.raises(ValueError, match=r"flatten_with_keys_fn for .*Cell.*tree\['a'\]"):
        pytree.tree_flatten_with_path({"a": cell(1)})
    assert pytree.keystr(pytree.tree_structure({"a": cell(1)}).paths()[0]) == "['a'][0]"


def test_class_decorator():
    @pytree.register_pytree_node_class
    class Scaled:
        def __init__(self, value, scale):
            self.value, self.scale = value, scale

        def tree_flatten(self):
            return iter([self.value]), self.scale

        @classmethod
        def tree_unflatten(cls, scale, children):
            return cls(*children, scale)

    assert vars(pytree.tree_map(str, Scaled(1, 2))) == {"value": "1", "scale": 2}
    assert hash(pytree.tree_structure(Scaled(1, 2))) != hash(pytree.tree_structure(Scaled(1, 3)))


def test_static_and_dropped_fields():
    @dataclasses.dataclass
    class Layer:
        weight: object
        bias: object = None
        name: str = dataclasses.field(default="", metadata={"static": True})
        heads: int = 1
        scratch: object = 0

    pytree.register_dataclass(Layer, drop_field_names=["scratch"], static_field_names=["heads"])
    assert pytree.tree_map(str, Layer(1, None, "a", 4, 9)) == Layer("1", None, "a", 4, 0)
    assert pytree.tree_structure(Layer(1, name="a")) != pytree.tree_structure(Layer(1, name="b"))
    assert pytree.flatten_keys(Layer(1, 2)) == {"weight": 1, "bias": 2}


@pytest.mark.parametrize(
    ("names", "message"), [([], r"leaves out \['value'\]"), (["value", "x"], r"no fields \['x'\]")]
)
def test_field_names_are_checked(cell, names, message):
    with pytest.raises(ValueError, match=message):
        pytree.register_dataclass(cell, field_names=names)


def test_constants_are_part_of_the_spec():
    @pytree.register_constant
    @dataclasses.dataclass(frozen=True)
    class Config:
        norm: str

    leaves, spec = pytree.tree_flatten([Config("l2")])
    assert (leaves, spec.unflatten([])) == ([], [Config("l2")])
    assert spec != pytree.tree_structure([Config("l1")])
    assert pytree.is_constant_class(Config)


def test_an_opaque_namedtuple_is_a_leaf():
    point = namedtuple("Point", "x y")
    warm([point(1, 2)])
    pytree.register_opaque(point)
    assert pytree.tree_leaves([point(1, 2)]) == [(1, 2)]


def test_strict_accepts_known_leaves():
    leaves = [torch.ones(1), np.ones(1), np.int8(1), 1, 1.0, "a", None, ..., slice(1), torch.half, Colour.RED]
    assert len(pytree.tree_flatten(leaves, strict=True)[0]) == len(leaves)


def test_strict_names_the_path_and_the_remedy(cell):
    with pytest.raises(TypeError, match=r"tree\['meta'\]\.label is a Bag.*register_model_output.*register_opaque"):
        pytree.tree_flatten({"meta": Box(1, Bag())}, strict=True)
    with pytest.raises(TypeError, match="register_dataclass"):
        pytree.tree_flatten(cell(1), strict=True)
    pytree.register_opaque(cell)
    assert len(pytree.tree_flatten([cell(1), Bag()], lambda node: type(node) is Bag, strict=True)[0]) == 2

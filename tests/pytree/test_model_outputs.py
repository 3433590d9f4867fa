"""Under torch's registration a ModelOutput is rebuilt as its constructor would, even where that is skipped."""

import dataclasses

import pytest
import torch
import torch.utils._pytree as torch_pytree
from transformers.utils import ModelOutput

from tracer import pytree


@dataclasses.dataclass
class Plain(ModelOutput):
    first: object = None
    second: object = None
    third: object = None


@dataclasses.dataclass
class Checked(Plain):
    def __post_init__(self):
        super().__post_init__()
        self.is_text = isinstance(self.first, str)


@dataclasses.dataclass(init=False)
class OwnInit(Plain):
    def __init__(self, first=None, second=None, third=None):
        super().__init__(first.upper() if isinstance(first, str) else first, second, third)


def state(output):
    return type(output), [*output.items()], [*vars(output).items()]


@pytest.mark.parametrize("cls", [Plain, Checked, OwnInit])
@pytest.mark.parametrize("fields", [["first"], ["third"], ["first", "third"], ["first", "second", "third"]])
def test_rebuilt_as_torch_does(cls, fields):
    output = cls(**dict.fromkeys(fields, 1))
    ours, theirs = pytree.tree_structure(output), torch_pytree.tree_structure(output)
    for first in (1, 2, None, "text", {"second": 3}, torch.ones(1)):
        for rest in (4, None):
            leaves = [first, *[rest] * (len(fields) - 1)]
            assert state(ours.unflatten(leaves)) == state(theirs.unflatten(leaves))


def test_items_added_out_of_order_go_back_to_the_order_of_the_fields():
    output = Plain(third=3)
    output["first"] = 1
    for _ in range(3):
        assert state(pytree.tree_map(abs, output)) == state(torch_pytree.tree_map(abs, output))


def test_supported_nodes_take_any_iterable():
    unflatten = pytree.SUPPORTED_NODES[Plain].unflatten_fn
    assert state(unflatten(iter([1, 2]), ["first", "second"])) == state(Plain(1, 2))


def test_the_constructor_is_skipped_once_it_is_known(monkeypatch):
    output = Plain(1, 2)
    pytree.tree_map(abs, output)
    monkeypatch.setattr(ModelOutput, "__post_init__", lambda self: pytest.fail("the constructor ran"))
    assert state(pytree.tree_map(abs, output)) == state(output)

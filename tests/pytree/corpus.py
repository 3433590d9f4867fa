"""Types, trees and strategies that the tests share. The types are registered with torch alone."""

import dataclasses
import enum
from collections import OrderedDict, defaultdict, deque, namedtuple

import torch
import torch.utils._pytree as torch_pytree
from hypothesis import settings
from hypothesis import strategies as st

from tracer import pytree
from tracer.pytree.spec import REPEATS_BEFORE_CODE

Pair = namedtuple("Pair", "first second")
torch_pytree._register_namedtuple(Pair, serialized_type_name="corpus.Pair")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Box:
    value: object
    label: object = None


torch_pytree.register_dataclass(Box, serialized_type_name="corpus.Box")


class Bag(dict):
    """Not registered."""


STORABLE = {
    "leaf": 1,
    "empty": ((), [], {}),
    "call": ((1, 2), {"mask": None, "scale": 0.5}),
    "keys": {"b": 1, "a": 2, 3: 3, None: 4, 2.5: 5, 'é"\n': 6, Colour.RED: 7},
    "ordered": OrderedDict(z=[1], y=OrderedDict(x=2), w=OrderedDict()),
    "default": defaultdict(list, a=[1, 2]),
    "deque": [deque([1, (2, 3)], maxlen=4), deque()],
    "namedtuple": Pair(1, Pair([2], 3)),
    "dataclass": [Box(1), Box([2], "b")],
    "wide": [*range(40), {f"k{index}": index for index in range(40)}],
    "records": [{"id": index, "span": (index, [])} for index in range(70)],
    "grid": tuple([(row, [column]) for column in range(70)] for row in range(5)),
    "hollow": [[[]] for _ in range(70)],
}
TREES = STORABLE | {
    "unregistered": [Bag(a=1), {1, 2}, "text", torch.Size([2, 3]), slice(1, 2)],
    "structseq": torch.return_types.max((1, [2])),
    "tuple keys": {(1, 2): 3, (): 4},
    "shared": [[1, 2]] * 3,
}

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
_keys = st.sampled_from(["a", "b", "c", 0, 1, None])


def _containers(children):
    lists, dicts = st.lists(children, max_size=4), st.dictionaries(_keys, children, max_size=3)
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(deque),
        dicts,
        dicts.map(OrderedDict),
        dicts.map(lambda items: defaultdict(int, items)),
        st.builds(Pair, children, children),
        st.builds(Box, children, children),
    )


trees = st.recursive(st.integers(0, 9) | st.none(), _containers, max_leaves=12)


@st.composite
def graphs(draw):
    """Mutable containers that hold leaves and one another, directly or through tuples."""
    nodes = [draw(st.sampled_from([list, dict, deque, lambda: Box(0)]))() for _ in range(draw(st.integers(1, 4)))]
    held = [*nodes, 1, 2]
    for _ in range(draw(st.integers(0, 3))):
        held.append(draw(st.sampled_from([tuple, Pair._make]))(draw(st.sampled_from(held)) for _ in range(2)))
    for node in nodes:
        first, second = draw(st.sampled_from(held)), draw(st.sampled_from(held))
        if isinstance(node, Box):
            node.value, node.label = first, second
        elif isinstance(node, dict):
            node.update(a=first, b=second)
        else:
            node.extend([first, second])
    return draw(st.sampled_from(held))


def warm(tree):
    """Repeat `tree` until its shape has generated code, and return its spec."""
    for _ in range(2 * REPEATS_BEFORE_CODE + 2):
        leaves, spec = pytree.tree_flatten(tree)
        pytree.tree_unflatten(leaves, spec)
    return spec


def nested(depth, wrap=lambda inner: [inner]):
    tree = 0
    for _ in range(depth):
        tree = wrap(tree)
    return tree

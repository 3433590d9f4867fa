"""The bulk check of a large state sees each write, also one by an instruction that Python has specialised."""

import dis
import types
from collections import OrderedDict

import pytest
import torch

import tracer
from tests.replay import WARM_CALLS

STORES = {
    "attribute": ("thing.value", "thing.value = new"),
    "augmented": ("thing.value", "thing.value += new - thing.value"),
    "setattr": ("thing.value", "object.__setattr__(thing, 'value', new)"),
    "through the dict": ("thing.value", "thing.__dict__['value'] = new"),
    "deleted and set": ("thing.value", "del thing.value; thing.value = new"),
    "first set": ("getattr(thing, 'late', 0)", "thing.late = new"),
    "over a class's": ("thing.shared", "thing.shared = new"),
    "in the class": ("thing.shared", "type(thing).shared = new"),
    "item": ("thing.table['a']", "thing.table['a'] = new"),
    "update": ("thing.table['a']", "thing.table |= {'a': new}"),
    "refilled": ("thing.table['a']", "thing.table.clear(); thing.table.update({'a': new})"),
    "filled": ("thing.empty.get('a', 0)", "thing.empty.update({'a': new})"),
    "ordered": ("thing.ordered['a']", "thing.ordered['a'] = new"),
    "global": ("NUMBER", "global NUMBER; NUMBER = new"),
}


def new_class(base):
    def __init__(self):
        base.__init__(self)
        self.value, self.table, self.empty, self.ordered = 0, {"a": 0}, {}, OrderedDict(a=0)

    members = {"__init__": __init__, "shared": 0, "__setattr__": object.__setattr__}
    return type("Thing", (base,), members)


@pytest.mark.parametrize("is_passed", [False, True], ids=["state", "argument"])
@pytest.mark.parametrize("is_warm_first", [False, True], ids=["warmed after", "warmed before"])
@pytest.mark.parametrize("base", [object, torch.nn.Module, types.SimpleNamespace], ids=lambda cls: cls.__name__)
@pytest.mark.parametrize(("read", "store"), STORES.values(), ids=STORES)
def test_a_warm_store_is_seen(read, store, base, is_warm_first, is_passed):
    cls = new_class(base)
    thing, other = cls(), cls()
    scope = {"NUMBER": 0, "ballast": [cls() for _ in range(60)], "thing": thing}
    exec(f"def store(thing, new):\n    {store}", scope)
    exec(f"def read(x, {'thing' if is_passed else '_'}): return x + {read} + sum(b.value for b in ballast)", scope)

    def warm():
        for _ in range(100):
            scope["store"](other, 0)

    fast, x = tracer.jit(scope["read"], backend="python"), torch.zeros(())
    given = thing if is_passed else None
    if is_warm_first:
        warm()
    for _ in range(4 * WARM_CALLS):
        fast(x, given)
    assert tracer.stats(fast).hits
    for twice in range(2):  # The second time, on an object that has been through the same as `thing`.
        warm()
        fast(x, given)
        scope["store"](thing, 1 + twice)
        assert fast(x, given) == 1 + twice
        other = thing


def test_the_warming_specialises_a_store():
    def store(thing):
        thing.value = 0

    thing = new_class(object)()
    for _ in range(100):
        store(thing)
    assert any(each.opname.startswith("STORE_ATTR_") for each in dis.get_instructions(store, adaptive=True))

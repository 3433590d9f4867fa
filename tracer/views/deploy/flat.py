"""Arguments and results in the plain containers that `torch.export` takes, and that load without their classes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tracer import pytree
from tracer.pytree import layout
from tracer.pytree.contents import is_readable

_PLAIN_CONSTANTS = (type(None), bool, int, float, str)


class Number:
    """A number in the arguments that the trace takes at run time. Unlike an int, it has an identity."""

    __slots__ = ("number",)

    def __init__(self, number: float) -> None:
        self.number = number


def is_variable(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | Number | torch.SymInt | torch.SymFloat)


def map_leaves(change: Callable[[Any], Any], thing: Any, copies: dict[int, Any]) -> Any:
    """A copy of any object with `change` applied to its leaves. `copies` gets the copy of each part, by its id."""
    found = layout.layout_of(type(thing)) if is_readable(type(thing)) and not is_variable(thing) else None
    if found is None:
        return change(thing)
    if id(thing) in copies:
        return copies[id(thing)]
    cls, items = type(thing), layout.read_items(thing, found)
    if found.base not in layout.FROZEN:  # It exists before its parts do, since they may hold it.
        copies[id(thing)] = layout.allocate(cls, (), layout.read_setting(thing, found))
    if found.base in layout.MAPPINGS:
        items = [(key, map_leaves(change, item, copies)) for key, item in items]
    else:
        items = [map_leaves(change, item, copies) for item in items]
    if found.base in layout.FROZEN:
        copies[id(thing)] = layout.allocate(cls, items)
    elif items:
        layout.write_items(copies[id(thing)], items)
    attributes = {name: map_leaves(change, held, copies) for name, held in layout.read_attributes(thing, found).items()}
    return layout.write_attributes(copies[id(thing)], attributes)


def copy_of(thing: Any) -> Any:
    """`thing` with new containers, objects and tensors."""
    clones: dict[int, torch.Tensor] = {}

    def clone(leaf: Any) -> Any:
        if type(leaf) is not torch.Tensor:
            return leaf
        if id(leaf) not in clones:
            with torch.inference_mode(leaf.is_inference()):
                clones[id(leaf)] = leaf.detach().clone().requires_grad_(leaf.requires_grad)
        return clones[id(leaf)]

    return map_leaves(clone, thing, {})


def variables_in(thing: Any) -> list[Any]:
    """The tensors and run-time numbers in any object, in order. A tensor that it holds twice is listed once."""
    found: dict[object, Any] = {}

    def note(leaf: Any) -> Any:
        if is_variable(leaf):
            found[id(leaf) if isinstance(leaf, torch.Tensor | Number) else object()] = leaf
        return leaf

    map_leaves(note, thing, {})
    return list(found.values())


def flatten(thing: Any, path: str) -> Any:
    """Mappings become dicts, and tuples and lists lose their class. Any other object becomes a list of its tensors."""
    if is_variable(thing) or type(thing) in _PLAIN_CONSTANTS:
        return thing
    if isinstance(thing, Mapping):
        return {key: flatten(item, f"{path}[{key!r}]") for key, item in thing.items()}
    if isinstance(thing, tuple | list):
        items = [flatten(item, f"{path}[{index}]") for index, item in enumerate(thing)]
        return tuple(items) if isinstance(thing, tuple) else items
    if not pytree.tree_is_leaf(thing):
        return [variable for leaf in pytree.tree_leaves(thing) for variable in variables_in(leaf)]
    if is_readable(type(thing)):
        return variables_in(thing)
    raise ValueError(
        f"{path} is a {type(thing).__name__}, which an exported program can neither take nor return. "
        "Export a function that takes and returns only tensors, numbers, strings and containers of them."
    )

"""A tree put together from its shape, contexts and leaves, without recursion."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tracer.pytree import layout
from tracer.pytree.nodes import DICT, LIST, REFERENCE, TUPLE
from tracer.pytree.records import Rebuilder
from tracer.pytree.shape import Shape

_FEW_KEYS = 16  # Below this, a counting loop is done before `zip` or `enumerate` has paid for itself.


def rebuild(shape: Shape, leaves: list[Any], contexts: Sequence[Any]) -> Any:
    """The tree that `walk` would take apart into these."""
    kinds, arities, offsets = shape.kinds, shape.arities, shape.offsets
    if REFERENCE in kinds:
        return _rebuild_graph(shape, leaves, contexts)
    # Going backwards, a container's children are the leaves that follow it and then the top of this stack.
    finished: list[Any] = []
    end = len(leaves)
    node = len(kinds)
    parent_of_records = None  # By the number of the last container in them.
    if shape.records:
        parent_of_records = {parent + found.length * found.size: parent for parent, found in shape.records.items()}
    while node:
        node -= 1
        start = offsets[node]
        stop = start + arities[node]
        if parent_of_records and node in parent_of_records:
            node = parent_of_records[node]
            start, records = offsets[node], shape.records[node]
            children = Rebuilder(shape, node, records, leaves, contexts).children()
            finished += reversed(leaves[start + records.num_leaves : end])
        elif stop > end:
            children = leaves[start:end] + finished[: end - stop - 1 : -1]
            del finished[end - stop :]
        else:
            children = leaves[start:stop]
            if stop < end:
                finished += reversed(leaves[stop:end])
        end = start
        kind = kinds[node]
        if kind is TUPLE:
            finished.append(tuple(children))
        elif kind is LIST:
            finished.append(children)
        elif kind is DICT and len(contexts[node]) == len(children) < _FEW_KEYS:
            mapping, position = {}, 0
            for key in contexts[node]:
                mapping[key] = children[position]
                position += 1
            finished.append(mapping)
        else:
            finished.append(kind.unflatten(children, contexts[node]))
    return finished[0] if kinds else leaves[0]


def _rebuild_graph(shape: Shape, leaves: list[Any], contexts: Sequence[Any]) -> Any:
    """A container that is needed before it can be built is allocated blank and filled later.

    A tuple cannot be, so whatever needs one waits for it.
    """
    kinds = shape.kinds
    targets = {node: shape.target(node, contexts) for node, kind in enumerate(kinds) if kind is REFERENCE}
    children = [[targets.get(child, child) for child in row] for row in shape.children()]
    made = {~number: leaf for number, leaf in enumerate(leaves)}
    waiting: dict[int, list[int]] = defaultdict(list)

    def is_available(node: int) -> bool:
        if node not in made and _can_be_filled(kinds[node].type):
            made[node] = layout.allocate(kinds[node].type)
        return node in made

    for first in shape.postorder():
        ready = [] if first in targets else [first]
        while ready:
            node = ready.pop()
            missing = [child for child in children[node] if not is_available(child)]
            if missing:
                waiting[min(missing)].append(node)
                continue
            value = kinds[node].unflatten([made[child] for child in children[node]], contexts[node])
            if node not in made:
                made[node] = value
            elif type(value) is type(made[node]):
                layout.become(made[node], value)
            else:
                raise _unclosable(kinds[node].type, f"its unflatten function returns a {type(value).__name__}")
            ready += waiting.pop(node, ())
    if waiting:
        raise _unclosable(kinds[min(waiting)].type, "no container on the loop can be made first and filled later")
    return made[0]


def _can_be_filled(node_type: Any) -> bool:
    found = layout.layout_of(node_type) if isinstance(node_type, type) else None
    return found is not None and found.base not in layout.FROZEN


def _unclosable(node_type: Any, reason: str) -> ValueError:
    return ValueError(
        f"Cannot rebuild a {node_type.__name__} that holds itself: {reason}. "
        "Keep it whole with is_leaf or pytree.register_opaque."
    )

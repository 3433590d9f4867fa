"""The one walk over a tree. Cycles, sharing and the size limits are handled here and nowhere else."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tracer.pytree.limits import MAX_DEPTH, MAX_NODES, TreeLimitError
from tracer.pytree.nodes import DICT, LIST, REFERENCE, TUPLE, IsLeaf, NodeDef
from tracer.pytree.records import MAX_RECORD_DEPTH, MIN_RECORDS, append_records
from tracer.pytree.registry import Table
from tracer.pytree.shape import Flat, Shape

# A walk that gets this long asks, at a tenth of the cost so far, whether sharing will carry it past the limit.
_SHARING_CHECK_AFTER, _SHARING_CHECK_NODES = 250_000, 25_000


def walk(
    tree: Any,
    table: Table,
    is_leaf: IsLeaf = None,
    keep_shared: Callable[[Any], bool] | None = None,
    containers: list[Any] | None = None,
    max_depth: int = MAX_DEPTH,
    truncate: bool = False,
) -> Flat:
    """Take `tree` apart, reading the types that `table` calls nodes.

    A container met inside itself becomes a reference, and so does a repeat of one that `keep_shared` accepts.
    `containers` receives the object behind each container of the shape. With `truncate`, containers at `max_depth`
    are leaves; without, anything deeper is an error.
    """
    [flat] = _steps(tree, table, [], False, is_leaf, keep_shared, containers, max_depth, truncate)
    return flat


def walk_lazily(tree: Any, table: Table, is_leaf: IsLeaf) -> Iterator[Any]:
    """The leaves of `tree`. No container is opened until the leaves before it have been consumed."""
    leaves: list[Any] = []
    for _ in _steps(tree, table, leaves, True, is_leaf, None, None, MAX_DEPTH, False):
        yield from leaves
        leaves.clear()


def _steps(
    tree: Any,
    table: Table,
    leaves: list[Any],
    pause: bool,
    is_leaf: IsLeaf,
    keep_shared: Callable[[Any], bool] | None,
    containers: list[Any] | None,
    max_depth: int,
    truncate: bool,
    max_nodes: int = MAX_NODES,
) -> Iterator[Any]:
    """Yields the result last, and with `pause` also None before each container."""
    known, leaf_types = table.kinds, table.leaf_types
    kinds: list[NodeDef] = []
    arities: list[int] = []
    offsets: list[int] = []
    contexts: list[Any] = []
    shape = Shape(kinds, arities, offsets, 0)
    # Each entry holds its container, so that no id in here can be reused by a child made on the fly.
    numbered: dict[int, tuple[int, Any]] = {}
    stack: list[tuple[Iterator[Any], Any]] = []
    siblings: Iterator[Any] = iter((tree,))
    children: Sequence[Any]
    context: Any
    is_plain = is_leaf is None and keep_shared is None
    by_columns = not pause and containers is None
    num_nodes, next_check = 1, _SHARING_CHECK_AFTER if max_nodes > _SHARING_CHECK_AFTER else max_nodes
    while True:
        for value in siblings:
            try:
                kind = known[type(value)]
            except KeyError:
                kind = table.kind_of(type(value))
            if (is_leaf is not None and is_leaf(value)) or kind is None:
                leaves.append(value)
                continue
            if pause:
                yield None
            identity = id(value)
            if identity in numbered:
                kind, children, context = REFERENCE, (), len(kinds) - numbered[identity][0]
            elif truncate and len(stack) >= max_depth:
                leaves.append(value)
                continue
            elif kind is TUPLE or kind is LIST:
                children, context = value, None
            elif kind is DICT:
                children, context = [*value.values()], [*value]
            else:
                children, context = kind.flatten(value)
            arity = len(children)
            num_nodes += arity
            if num_nodes > next_check:
                # `is_leaf` may have state, so it is never shown a node twice.
                if num_nodes > max_nodes or (is_plain and _sharing_passes_limit(tree, table)):
                    raise _too_large(stack, value)
                next_check = max_nodes
            if len(stack) >= max_depth and arity:
                raise _too_deep(stack, value)
            arities.append(arity)
            offsets.append(len(leaves))
            contexts.append(context)
            kinds.append(kind)
            if containers is not None:
                containers.append(value)
            if is_plain:  # Most containers hold only leaves, and need no place on the stack.
                for child in children:
                    if type(child) not in leaf_types:
                        break
                else:
                    leaves += children
                    continue
                if arity >= MIN_RECORDS and by_columns and len(stack) + MAX_RECORD_DEPTH < max_depth:
                    added = append_records(children, table, max_nodes - num_nodes, shape, leaves, contexts)
                    if added is not None:
                        num_nodes += added
                        continue
            elif kind is REFERENCE:
                continue
            numbered[identity] = len(kinds) - 1, value
            stack.append((siblings, value))
            siblings = iter(children)
            break
        else:
            if not stack:
                break
            siblings, value = stack.pop()
            if keep_shared is None:
                numbered.popitem()
            elif not keep_shared(value):
                del numbered[id(value)]
    shape.num_leaves = len(leaves)
    yield leaves, shape, contexts


def _sharing_passes_limit(tree: Any, table: Table) -> bool:
    """Whether `tree` is a few containers, shared so often that reading each repeat would pass the limit."""
    try:
        [(_, shape, contexts)] = _steps(
            tree, table, [], False, None, lambda _: True, None, MAX_DEPTH, False, _SHARING_CHECK_NODES
        )
    except TreeLimitError:
        return False
    children = shape.children()
    sizes: dict[int, int] = {}  # A leaf counts as one, and so does a loop, whose target has no size yet.
    for node in shape.postorder():
        if shape.kinds[node] is REFERENCE:
            sizes[node] = sizes.get(shape.target(node, contexts), 1)
        else:
            sizes[node] = 1 + sum(sizes.get(child, 1) for child in children[node])
    return sizes[0] > MAX_NODES


def _place(stack: list[tuple[Iterator[Any], Any]], value: Any) -> str:
    """Where the walk stands. A path of thousands of steps would say less than a count of the types along it."""
    counts = Counter(type(container).__name__ for _, container in stack)
    above = ", ".join(f"{count:,} {name}" for name, count in counts.most_common(3))
    return f"a {type(value).__name__} inside {above}" if above else f"the root {type(value).__name__}"


def _too_deep(stack: list[tuple[Iterator[Any], Any]], value: Any) -> TreeLimitError:
    return TreeLimitError(
        f"The tree is nested past the depth limit of {MAX_DEPTH:,}, at {_place(stack, value)}. If a node makes new "
        "children without end, keep it whole with is_leaf or pytree.register_opaque."
    )


def _too_large(stack: list[tuple[Iterator[Any], Any]], value: Any) -> TreeLimitError:
    return TreeLimitError(
        f"The tree passes the limit of {MAX_NODES:,} nodes, at {_place(stack, value)}. If it holds the same "
        "containers many times, pass keep_shared=True; else keep large parts whole with is_leaf."
    )

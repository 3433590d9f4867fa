"""`tree_equal`."""

from __future__ import annotations

from typing import Any

from tracer.pytree.flatten import tree_flatten
from tracer.pytree.keys import place_of
from tracer.pytree.nodes import IsLeaf
from tracer.pytree.values import same_value


def tree_equal(left: Any, right: Any, is_leaf: IsLeaf = None) -> bool:
    """Whether two trees have equal specs and equal leaves.

    Tensors and arrays are equal if their shapes, dtypes and values are. NaN equals NaN. The order of keys counts.
    """
    (left_leaves, spec), (right_leaves, right_spec) = tree_flatten(left, is_leaf), tree_flatten(right, is_leaf)
    if spec != right_spec:
        return False
    for number, (one, other) in enumerate(zip(left_leaves, right_leaves, strict=True)):
        try:
            if not same_value(one, other):
                return False
        except (RuntimeError, ValueError) as error:  # `==` met tensors or a loop inside a leaf.
            raise TypeError(
                f"{place_of(~number, spec._shape, spec._contexts)} is a {type(one).__name__}, a leaf that `==` cannot "
                "compare. Register its type as a node, so that its parts are compared."
            ) from error
    return True

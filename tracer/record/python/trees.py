"""Tracer's own tree functions inside a recorded call. They take the plain walk, past the caches that speed it up."""

from __future__ import annotations

from typing import Any

from tracer.pytree import flatten, layout, recurring, registry
from tracer.pytree.spec import assemble
from tracer.pytree.walk import walk
from tracer.record.python.handlers import handles
from tracer.record.recorder import Recorder


@handles(registry.current, takes=0)
def _empty_table(recorder: Recorder, function: Any) -> registry.Table:
    """Each type is then looked up in the registry again, which guards just that type."""
    return registry.Table(recorder.heap.fixed(registry.table.find, "the registry"))


@handles(layout.layout_of, takes=1)
def _layout_of(recorder: Recorder, function: Any, cls: type) -> Any:
    return function(cls)  # It cannot change.


@handles(flatten.tree_flatten, takes=(1, 2), keywords=("is_leaf", "strict", "keep_shared"))
@handles(recurring.flatten, takes=(2, 3))
def _flatten(recorder: Recorder, function: Any, tree: Any, is_leaf: Any = None, *_: Any, **options: Any) -> Any:
    if any(options.values()):
        return recorder.instrumented(function)(tree, is_leaf, **options)
    leaves, shape, contexts = recorder.call(walk, tree, recorder.call(registry.current), is_leaf)
    return leaves, recorder.call(assemble, shape, contexts)

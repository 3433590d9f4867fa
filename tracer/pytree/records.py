"""A container of many like records, flattened and rebuilt a column at a time.

A column holds one field of every record. Work on it runs in C loops, so it is fast at first sight and at any length.
"""

from __future__ import annotations

import functools
from collections import namedtuple
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, filterfalse, repeat
from operator import add, countOf
from typing import Any

from tracer.pytree.nodes import DICT, LIST, ORDERED_DICT, TUPLE, NodeDef
from tracer.pytree.registry import Table
from tracer.pytree.shape import Field, Records, Shape

MIN_RECORDS = 48  # With fewer, setting up the columns costs more than it saves.
MAX_RECORD_DEPTH = 8
MAX_FIELDS = 256  # In one record. This bounds the work that is lost on records that hold themselves.
_MAX_COLUMNS = 32  # A container of more leaves is read as one row.


class _Unlike(Exception):
    """The records differ in structure, or are too large."""


def append_records(
    records: Sequence[Any], table: Table, max_nodes: int, shape: Shape, leaves: list[Any], contexts: list[Any]
) -> int | None:
    """Flatten the children of the last container of `shape`, and return how many nodes lie below them.

    Adds nothing and returns None unless they are containers of one structure, with at most `max_nodes` below. A
    container that holds only leaves, a row, may differ in length from record to record.
    """
    columns = _Columns(table, len(records), max_nodes)
    try:
        record = columns.read(records, 0)
    except _Unlike:
        return None
    assert record is not None
    node, first_leaf = len(shape.kinds) - 1, len(leaves)
    columns.append_to(shape, leaves, contexts)
    found = Records(record, len(records), len(columns.fields), len(leaves) - first_leaf, bool(columns.rows))
    if not shape.records:
        shape.records = {}
    shape.records[node] = found
    return columns.num_nodes


class _Columns:
    """Like records taken apart, with a column for each node of a record, in pre-order."""

    def __init__(self, table: Table, count: int, max_nodes: int) -> None:
        self.table, self.count, self.max_nodes = table, count, max_nodes
        self.num_nodes = self.num_fields = 0
        # These four have an entry for each container of a record.
        self.fields: list[Field] = []
        self.arities: list[list[int]] = []
        self.contexts: list[Iterable[Any] | None] = []
        self.gaps: list[int] = []  # How many leaves, a row aside, lie between it and the next.
        self.leaves: list[Sequence[Any]] = []
        self.rows: set[int] = set()  # The places in `leaves` of the columns that hold rows.

    def read(self, column: Sequence[Any], depth: int) -> Field | None:
        """Take a column apart, and return its structure: None if it holds leaves."""
        kind, *others = {*map(self.table.kind_of, {*map(type, column)})}
        if kind is None and depth and not others:
            self.leaves.append(column)
            self.gaps[-1] += 1
            return None
        if kind is None or others or depth == MAX_RECORD_DEPTH:
            raise _Unlike
        rows, arities, contexts = self._open(kind, column)
        arity = arities[0]
        is_ragged = countOf(arities, arity) != self.count
        self.num_nodes += sum(arities) if is_ragged else arity * self.count
        if self.num_nodes > self.max_nodes:
            raise _Unlike
        self.arities.append(arities)
        self.contexts.append(contexts)
        self.gaps.append(0)
        if is_ragged or arity > _MAX_COLUMNS:
            rows = [*rows]
            if self._are_leaves(chain.from_iterable(rows)):
                self.rows.add(len(self.leaves))
                self.leaves.append(rows)
                self.fields.append(row := Field(kind, None))
                return row
        self.num_fields += arity
        if is_ragged or self.num_fields > MAX_FIELDS:
            raise _Unlike
        children: list[Field | None] = []
        self.fields.append(field := Field(kind, children))
        values = [*chain.from_iterable(rows)]
        for position in range(arity):
            children.append(self.read(values[position::arity], depth + 1))
        return field

    def _are_leaves(self, values: Iterable[Any]) -> bool:
        """Stops at the first container."""
        return not any(map(self.table.kind_of, filterfalse(self.table.leaf_types.__contains__, map(type, values))))

    def _open(self, kind: NodeDef, column: Sequence[Any]) -> tuple[Iterable[Any], list[int], Iterable[Any] | None]:
        """The children, arity and context of each container of a column."""
        if kind is TUPLE or kind is LIST:
            return column, [*map(len, column)], None
        if kind is DICT or kind is ORDERED_DICT:
            return map(kind.type.values, column), [*map(len, column)], map(list, column)
        if kind.type is namedtuple:
            plain = [*map(tuple, column)]
            return plain, [*map(len, plain)], map(type, column)
        rows, contexts, nodes_left = [], [], self.max_nodes
        for value in column:
            children, context = kind.flatten(value)
            nodes_left -= len(children)
            if nodes_left < 0:
                raise _Unlike
            rows.append(children)
            contexts.append(context)
        return rows, [*map(len, rows)], contexts

    def append_to(self, shape: Shape, leaves: list[Any], contexts: list[Any]) -> None:
        shape.kinds += [field.kind for field in self.fields] * self.count
        shape.arities += self._interleave(self.arities)
        contexts += self._interleave(self.contexts)
        if not self.rows:
            shape.offsets += accumulate((self.gaps * self.count)[:-1], initial=len(leaves))
            leaves += self._interleave(self.leaves)
            return
        gaps = [
            map(add, arities, repeat(gap)) if field.children is None else [gap] * self.count
            for field, gap, arities in zip(self.fields, self.gaps, self.arities, strict=True)
        ]
        shape.offsets += accumulate(self._interleave(gaps)[:-1], initial=len(leaves))
        rows = [column if place in self.rows else zip(column) for place, column in enumerate(self.leaves)]
        for row in self._interleave(rows):
            leaves += row

    def _interleave(self, columns: Sequence[Iterable[Any] | None]) -> list[Any]:
        """The first item of each column, then the second, and so on. None stands for a column of None."""
        merged = [None] * (len(columns) * self.count)
        for position, column in enumerate(columns):
            if column is not None:
                merged[position :: len(columns)] = column
        return merged


class Rebuilder:
    """Puts together the records that are the children of one container, reading their nodes in pre-order."""

    def __init__(self, shape: Shape, node: int, records: Records, leaves: list[Any], contexts: Sequence[Any]) -> None:
        self.shape, self.records, self.leaves, self.contexts = shape, records, leaves, contexts
        self.node = node  # The container of the first record that was read last.
        self.stop = node + 1 + records.length * records.size
        self.leaf = shape.offsets[node]  # The next leaf of the first record.
        self.leaf_stop = self.leaf + records.num_leaves
        self.starts: list[int] = []  # With rows: where each record's leaves go on after `node`, if it is a row too.

    def children(self) -> list[Any]:
        return [*self._containers(self.records.record)]

    def _leaves(self) -> Iterable[Any]:
        first = self.leaf
        self.leaf += 1
        if self.records.has_rows:
            leaves, shift = self.leaves, first - self.starts[0]
            return [leaves[start + shift] for start in self.starts]
        return self.leaves[first : self.leaf_stop : self.records.num_leaves // self.records.length]

    def _containers(self, field: Field) -> Iterable[Any]:
        self.node += 1
        kind, column = field.kind, slice(self.node, self.stop, self.records.size)
        if self.records.has_rows:
            self.starts = self.shape.offsets[column]
        rows: Iterable[Any]
        if field.children is None:
            leaves, starts = self.leaves, self.starts
            self.starts = [*map(add, starts, self.shape.arities[column])]
            self.leaf = self.starts[0]
            rows = [leaves[start:stop] for start, stop in zip(starts, self.starts, strict=True)]
        else:
            columns = [self._leaves() if child is None else self._containers(child) for child in field.children]
            if kind is DICT:
                return _dicts_of(len(columns))(self.contexts[column], *columns)
            rows = zip(*columns, strict=True) if columns else repeat((), self.records.length)
            if kind is TUPLE:
                return rows
            if kind.type is namedtuple:
                return [cls(*row) for cls, row in zip(self.contexts[column], rows, strict=True)]
            rows = map(list, rows)
        if kind is LIST:
            return rows
        return [kind.unflatten(row, context) for row, context in zip(rows, self.contexts[column], strict=True)]


@functools.cache
def _dicts_of(arity: int) -> Callable[..., list[dict[Any, Any]]]:
    """A function from each dict's keys, and a column for each key, to the dicts. A display beats `dict(zip())`."""
    keys = ", ".join(f"k{position}" for position in range(arity))
    values = "".join(f" v{position}," for position in range(arity))
    items = ", ".join(f"k{position}: v{position}" for position in range(arity))
    return eval(f"lambda *columns: [{{{items}}} for [{keys}],{values} in zip(*columns)]")

"""Straight-line Python that takes apart, or puts together, the trees of one shape.

The source holds only numbers and names made here. Keys and other contexts are read at run time.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tracer.pytree.nodes import DICT, LIST, ORDERED_DICT, TUPLE, NodeDef
from tracer.pytree.records import MAX_FIELDS, MIN_RECORDS, Rebuilder
from tracer.pytree.registry import Table
from tracer.pytree.shape import Field, Records, Shape

MAX_GENERATED_NODES = 200_000
MAX_GENERATED_DEPTH = 32
MAX_SOURCE_LENGTH = 400_000  # Characters; compiling these takes a few tenths of a second.

_WIDE = 16  # From this many leaves, one bulk operation beats naming each.
_LOOP_CHILDREN, _LOOP_CONTAINERS = 4, 128  # Alike children share one loop body if they are and hold this many.
_MAX_UNROLLED = 1024  # Items of an OrderedDict that get a line each.
_EARLY = 8  # Among the first containers lengths are tested, since a wrong guess should not cost an exception.


def generate_match(shape: Shape, table: Table, spec_class: type) -> Callable[..., Any] | None:
    """`match(tree)`: the leaves and spec of a tree of this shape, else None. None if the shape does not suit.

    `match(tree, True)` accepts any subtree in the place of a leaf.
    """
    return _Matcher(shape).function(table, spec_class) if _suits(shape) else None


def generate_build(shape: Shape) -> Callable[[list[Any], Sequence[Any]], Any] | None:
    """`build(leaves, contexts)`: the tree. None if the shape does not suit."""
    return _Builder(shape).function() if _suits(shape) else None


def _suits(shape: Shape) -> bool:
    return shape.num_nodes <= MAX_GENERATED_NODES and not shape.has_references and shape.depth <= MAX_GENERATED_DEPTH


class _Writer:
    """The source of one function, and the objects that it names."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.children = shape.children()
        self.structures = self._number_structures()
        self.lines: list[str] = []
        self.indent = ""
        self.constants: dict[str, Any] = {}
        self.counter = itertools.count()

    def _number_structures(self) -> dict[int, int]:
        """A number for each container, the same for those of the same shape."""
        structures: dict[int, int] = {}
        numbers: dict[tuple[Any, ...], int] = {}
        for node in reversed(range(len(self.children))):
            structure = self.shape.kinds[node], *map(structures.get, self.children[node])
            structures[node] = numbers.setdefault(structure, len(numbers))
        return structures

    def is_flat(self, node: int) -> bool:
        """Whether a container holds many leaves and nothing else."""
        return self.shape.arities[node] >= _WIDE and self.shape.extents[node][0] == 1

    def is_uniform(self, node: int) -> bool:
        """Whether a container's children are worth a loop."""
        return (
            self.shape.arities[node] >= _LOOP_CHILDREN
            and self.shape.extents[node][0] >= _LOOP_CONTAINERS
            and len({*map(self.structures.get, self.children[node])}) == 1
        )

    def variable(self) -> str:
        return f"v{next(self.counter)}"

    def constant(self, value: Any) -> str:
        name = f"k{id(value):x}"
        self.constants[name] = value
        return name

    def write(self, line: str) -> None:
        self.lines.append(self.indent + line)

    def unpack(self, source: str, count: int) -> list[str]:
        names = [self.variable() for _ in range(count)]
        if names:
            self.write(f"{_listed(names)} = {source}")
        return names

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.write(header)
        self.indent += " "
        yield
        self.indent = self.indent[:-1]

    def compiled(self, name: str, **namespace: Any) -> Any:
        source = "\n".join(self.lines)
        if len(source) > MAX_SOURCE_LENGTH:
            return None
        namespace.update(self.constants)
        exec(compile(source, f"<tracer pytree {name}>", "exec"), namespace)  # noqa: S102
        return namespace.pop(name)


def _listed(expressions: Sequence[str]) -> str:
    return "".join(f"{expression}," for expression in expressions)


class _Matcher(_Writer):
    """Writes `match`, which tests each container as it opens it, and the leaves at the end."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.pending: dict[str, list[str]] = {"leaves": [], "contexts": []}  # Expressions yet to join each list.
        self.has_lists = False
        self.has_few_leaves = shape.num_leaves < _WIDE

    def function(self, table: Table, spec_class: type) -> Any:
        with self.block("def match(tree, as_prefix=False):"):
            with self.block("try:"):
                self.visit(self.shape.root, "tree")
                tests = ["all_in(map(type, leaves))"]
                if self.has_few_leaves and not self.has_lists:
                    tests = [f"type({leaf}) in leaf_types" for leaf in self.pending["leaves"]]
                self.flush()
            self.write("except (ValueError, KeyError): return")  # Other than so many children, or a key that changed.
            only_leaves = " and ".join(tests) if tests else "True"
            with self.block(f"if {only_leaves} or as_prefix:"):
                self.write("spec = new(Spec); spec._shape = shape; spec._contexts = contexts")
                self.write("return leaves, spec")
        return self.compiled(
            "match",
            shape=self.shape,
            Spec=spec_class,
            new=object.__new__,
            kind_of=table.kinds.get,
            leaf_types=table.leaf_types,
            all_in=table.leaf_types.issuperset,
        )

    def flush(self) -> None:
        """Write the lines that add the pending expressions to the two lists."""
        for name, expressions in self.pending.items():
            if not self.has_lists:
                self.write(f"{name} = [{_listed(expressions)}]")
                continue
            for expression in expressions:
                is_many = expression.startswith("*")
                self.write(f"{name} += {expression[1:]}" if is_many else f"{name}.append({expression})")
        self.pending = {name: [] for name in self.pending}
        self.has_lists = True

    def visit(self, node: int, value: str) -> None:
        if node < 0:
            self.pending["leaves"].append(value)
            return
        kind, arity = self.shape.kinds[node], self.shape.arities[node]
        flat, uniform = self.is_flat(node), self.is_uniform(node)
        by_key = kind in (DICT, ORDERED_DICT) and not (flat or uniform)
        items, context = self.open(kind, value, by_key)
        if flat or uniform or not arity or (node < _EARLY and not self.has_lists):
            self.write(f"if len({value if kind is DICT else items}) != {arity}: return")
        children: list[str] = []
        if by_key:  # One iterator and some look-ups cost less than two iterators.
            keys = self.unpack(value, arity)
            context, children = f"[{_listed(keys)}]", [f"{value}[{key}]" for key in keys]
        self.pending["contexts"].append(context)
        if flat:
            self.pending["leaves"].append(f"*{items}")
        elif uniform:
            self.flush()
            child = self.variable()
            with self.block(f"for {child} in {items}:"):
                self.visit(self.children[node][0], child)
                self.flush()
        else:
            for number, child in zip(self.children[node], children or self.unpack(items, arity), strict=True):
                is_used_often = number >= 0 or self.has_few_leaves
                self.visit(number, self.named(child) if is_used_often else child)

    def named(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        name = self.variable()
        self.write(f"{name} = {expression}")
        return name

    def open(self, kind: NodeDef, value: str, by_key: bool) -> tuple[str, str]:
        """Check a container's type. Returns expressions for its children and its context."""
        if kind.type is namedtuple:
            self.write(f"if getattr(kind_of(type({value})), 'type', None) is not {self.constant(namedtuple)}: return")
            return value, f"type({value})"
        self.write(f"if type({value}) is not {self.constant(kind.type)}: return")
        if kind is TUPLE or kind is LIST or by_key:
            return value, "None"
        if kind is DICT:
            return f"{value}.values()", f"[*{value}]"
        items, context = self.unpack(f"{self.constant(kind.flatten)}({value})", 2)
        return items, context


class _Builder(_Writer):
    """Writes `build`, as one expression after the unpacking of each dict's keys."""

    def function(self) -> Any:
        with self.block("def build(leaves, contexts):"):
            self.write(f"return {self.expression(self.shape.root)}")
        return self.compiled("build", shape=self.shape, Rebuilder=Rebuilder)

    def expression(self, node: int) -> str:
        if node < 0:
            return f"leaves[{~node}]"
        kind, start, arity = self.shape.kinds[node], self.shape.offsets[node], self.shape.arities[node]
        if kind is ORDERED_DICT and arity <= _MAX_UNROLLED:
            return self.ordered_dict(node)
        if self.is_flat(node):
            children = f"leaves[{start}:{start + arity}]"
        elif records := self.records(node):
            children = f"Rebuilder(shape, {node}, {self.constant(records)}, leaves, contexts).children()"
        else:
            parts = [self.expression(child) for child in self.children[node]]
            if kind is TUPLE:
                return f"({_listed(parts)})"
            if kind is DICT:
                keys = self.unpack(f"contexts[{node}]", arity)
                items = [f"{key}: {part}" for key, part in zip(keys, parts, strict=True)]
                return "{" + _listed(items) + "}"
            if kind.type is namedtuple:
                return f"contexts[{node}]({_listed(parts)})"
            children = f"[{_listed(parts)}]"
        if kind is LIST:
            return children
        return f"{self.constant(kind.unflatten)}({children}, contexts[{node}])"

    def ordered_dict(self, node: int) -> str:
        mapping, keys = self.variable(), self.unpack(f"contexts[{node}]", self.shape.arities[node])
        self.write(f"{mapping} = {self.constant(OrderedDict)}()")
        for key, child in zip(keys, self.children[node], strict=True):
            self.write(f"{mapping}[{key}] = {self.expression(child)}")
        return mapping

    def records(self, node: int) -> Records | None:
        """The children of `node`, if they are best rebuilt by columns."""
        count = self.shape.arities[node]
        if count < MIN_RECORDS or not self.is_uniform(node):
            return None
        size, num_leaves = self.shape.extents[node + 1]
        if size + num_leaves > MAX_FIELDS:
            return None
        return Records(self.field(node + 1), count, size, count * num_leaves, has_rows=False)

    def field(self, node: int) -> Field:
        return Field(
            self.shape.kinds[node], [None if child < 0 else self.field(child) for child in self.children[node]]
        )

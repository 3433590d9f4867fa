"""Straight-line Python that takes apart, or puts together, the trees of one shape.

The source holds only numbers and names made here. Keys and other contexts are read at run time.
"""

from __future__ import annotations

import itertools
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tracer.pytree.nodes import DICT, LIST, ORDERED_DICT, TUPLE
from tracer.pytree.registry import Table
from tracer.pytree.shape import Shape

MAX_GENERATED_NODES = 200_000
MAX_GENERATED_DEPTH = 32
MAX_SOURCE_LENGTH = 400_000  # Characters; compiling these takes a few tenths of a second.

_WIDE = 12  # From this many leaves, one bulk operation beats naming each.
_LOOP_CHILDREN, _LOOP_CONTAINERS = 4, 128  # Alike children share one loop body if they are and hold this many.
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
        self.forms = self._number_forms()
        self.lines: list[str] = []
        self.indent = ""
        self.constants: dict[str, Any] = {}
        self.counter = itertools.count()

    def _number_forms(self) -> dict[int, int]:
        """A number for each container, the same for those of the same shape."""
        forms: dict[int, int] = {}
        numbers: dict[tuple[Any, ...], int] = {}
        for node in reversed(range(len(self.children))):
            form = self.shape.kinds[node], *map(forms.get, self.children[node])
            forms[node] = numbers.setdefault(form, len(numbers))
        return forms

    def is_flat(self, node: int) -> bool:
        """Whether a container holds many leaves and nothing else."""
        return self.shape.arities[node] >= _WIDE and self.shape.extents[node][0] == 1

    def is_uniform(self, node: int) -> bool:
        """Whether a container's children are worth a loop."""
        return (
            self.shape.arities[node] >= _LOOP_CHILDREN
            and self.shape.extents[node][0] >= _LOOP_CONTAINERS
            and len({*map(self.forms.get, self.children[node])}) == 1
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
        exec(compile(source, f"<tracer.pytree {name}>", "exec"), namespace)
        return namespace.pop(name)


def _listed(expressions: Sequence[str]) -> str:
    return "".join(f"{expression}," for expression in expressions)


class _Matcher(_Writer):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.pending: dict[str, list[str]] = {"leaves": [], "contexts": []}  # Expressions yet to join each list.
        self.has_lists = False

    def function(self, table: Table, spec_class: type) -> Any:
        with self.block("def match(tree, as_prefix=False):"):
            with self.block("try:"):
                self.visit(self.shape.root, "tree")
                named = self.pending["leaves"]
                few = not self.has_lists and len(named) == self.shape.num_leaves < _WIDE
                tests = [f"type({leaf}) in leaf_types" for leaf in named] if few else ["all_in(map(type, leaves))"]
                self.flush()
            self.write("except ValueError: return")  # Too many or too few children to unpack.
            with self.block(f"if {' and '.join(tests) or True} or as_prefix:"):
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
        for name, expressions in self.pending.items():
            if not self.has_lists:
                self.write(f"{name} = [{_listed(expressions)}]")
            elif len(expressions) > 1:
                self.write(f"{name} += {_listed(expressions)}")
            elif expressions:
                [only] = expressions
                self.write(f"{name} += {only[1:]}" if only.startswith("*") else f"{name}.append({only})")
        self.pending = {name: [] for name in self.pending}
        self.has_lists = True

    def visit(self, node: int, value: str) -> None:
        if node < 0:
            self.pending["leaves"].append(value)
            return
        sized, items = self.open(node, value)
        arity, flat, uniform = self.shape.arities[node], self.is_flat(node), self.is_uniform(node)
        if flat or uniform or not arity or (node < _EARLY and not self.has_lists):
            self.write(f"if len({sized}) != {arity}: return")
        if flat:
            self.pending["leaves"].append(f"*{items}")
        elif uniform:
            self.flush()
            child = self.variable()
            with self.block(f"for {child} in {items}:"):
                self.visit(self.children[node][0], child)
                self.flush()
        else:
            for number, child in zip(self.children[node], self.unpack(items, arity), strict=True):
                self.visit(number, child)

    def open(self, node: int, value: str) -> tuple[str, str]:
        """Check a container's type and note its context. Returns what has its length, and what yields its children."""
        kind = self.shape.kinds[node]
        if kind.type is namedtuple:
            self.write(f"if kind_of(type({value})) is not {self.constant(kind)}: return")
        else:
            self.write(f"if type({value}) is not {self.constant(kind.type)}: return")
        if kind is TUPLE or kind is LIST:
            items, context = value, "None"
        elif kind is DICT or kind is ORDERED_DICT:
            items, context = f"{value}.values()", f"[*{value}]"
        elif kind.type is namedtuple:
            items, context = value, f"type({value})"
        else:
            items, context = self.unpack(f"{self.constant(kind.flatten)}({value})", 2)
            value = items
        self.pending["contexts"].append(context)
        return value, items


class _Builder(_Writer):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        # Inside a loop, leaves and contexts are counted from those of one child, in sequences of their own.
        self.leaves, self.first_leaf = "leaves", 0
        self.contexts, self.first_node = "contexts", 0

    def function(self) -> Any:
        with self.block("def build(leaves, contexts):"):
            self.write(f"return {self.expression(self.shape.root)}")
        return self.compiled("build")

    def expression(self, node: int) -> str:
        if node < 0:
            return f"{self.leaves}[{~node - self.first_leaf}]"
        kind, context = self.shape.kinds[node], f"{self.contexts}[{node - self.first_node}]"
        if self.is_flat(node):
            children = self.leaves_below(node) if self.leaves == "leaves" else f"[*{self.leaves_below(node)}]"
        elif self.is_uniform(node):
            children = self.loop(node)
        else:
            parts = [self.expression(child) for child in self.children[node]]
            if kind is TUPLE:
                return f"({_listed(parts)})"
            if kind is DICT:
                pairs = zip(self.unpack(context, len(parts)), parts, strict=True)
                return f"{{{_listed([f'{key}: {part}' for key, part in pairs])}}}"
            if kind.type is namedtuple:
                return f"{context}({_listed(parts)})"
            children = f"[{_listed(parts)}]"
        return children if kind is LIST else f"{self.constant(kind.unflatten)}({children}, {context})"

    def leaves_below(self, node: int) -> str:
        start = self.shape.offsets[node] - self.first_leaf
        return f"{self.leaves}[{start}:{start + self.shape.extents[node][1]}]"

    def loop(self, node: int) -> str:
        """Build the children of a uniform container into a list, and return its name."""
        child = self.children[node][0]
        size, num_leaves = self.shape.extents[child]
        start = child - self.first_node
        below = f"{self.contexts}[{start}:{start + size * self.shape.arities[node]}]"
        chunks = f"zip(*[iter({below})] * {size})"
        outer = self.leaves, self.first_leaf, self.contexts, self.first_node
        built, leaves, contexts = self.variable(), self.variable(), self.variable()
        header = f"for {contexts} in {chunks}:"
        if num_leaves:
            header = (
                f"for {leaves}, {contexts} in zip(zip(*[iter({self.leaves_below(node)})] * {num_leaves}), {chunks}):"
            )
        self.write(f"{built} = []")
        with self.block(header):
            self.leaves, self.first_leaf = leaves, self.shape.offsets[child]
            self.contexts, self.first_node = contexts, child
            self.write(f"{built}.append({self.expression(child)})")
        self.leaves, self.first_leaf, self.contexts, self.first_node = outer
        return built

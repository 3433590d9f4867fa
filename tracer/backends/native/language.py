"""A small vector language. Running Python that uses it writes one function of LLVM IR.

Python's own loops and conditions run while the code is written, so they unroll and specialise it. `loop` and `when`
write the loops and conditions that run later. Floats are float32, alone or as a vector of `lanes()`.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence

from tracer.backends.native.processor import Processor

INT, FLOAT, BOOL, ADDRESS = "i64", "float", "i1", "ptr"
type Number = Expr | int | float
type Index = Expr | int


class Function:
    """The text of the function that is being written. The compiler's lock lets only one be written at a time."""

    current: Function

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.declarations: set[str] = set()
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self._names = 0
        Function.current = self

    def name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def text(self, name: str, parameters: Sequence[Expr], returns: str) -> str:
        end = "ret void" if returns == "void" else "unreachable"
        head = f'define {returns} @{name}({", ".join(map(str, parameters))}) nounwind "min-legal-vector-width"="512" {{'
        return "\n".join([*sorted(self.declarations), head, *self.allocations, *self.lines, end, "}", ""])


def target() -> Processor:
    return Function.current.processor


def lanes() -> int:
    return target().lanes


def vector_of(element: str, count: int | None = None) -> str:
    return f"<{count or lanes()} x {element}>"


def statement(text: str) -> None:
    Function.current.lines.append(text)


def emit(kind: str, instruction: str) -> Expr:
    name = f"%{Function.current.name()}"
    statement(f"{name} = {instruction}")
    return Expr(kind, name)


def call(kind: str, callee: str | Expr, *args: Expr) -> Expr:
    """Call an LLVM intrinsic or a function of CPython or torch by name, or a function by its address."""
    if isinstance(callee, str):
        Function.current.declarations.add(f"declare {kind} @{callee}({', '.join(arg.kind for arg in args)})")
    text = f"call {kind} {f'@{callee}' if isinstance(callee, str) else callee.name}({', '.join(map(str, args))})"
    if kind != "void":
        return emit(kind, text)
    statement(text)
    return Expr(kind, "")


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> Callable[[Expr, Number], Expr]:
    def apply(self: Expr, other: Number) -> Expr:
        left, right = _alike(other, self) if reflected else _alike(self, other)
        instruction = on_floats if left.element == FLOAT else on_integers
        kind = left.with_element(BOOL) if "cmp" in instruction else left.kind
        return emit(kind, f"{instruction} {left}, {right.name}")

    return apply


class Expr:
    """A value of the running code: an integer, a float, a condition, or a vector of one of those."""

    def __init__(self, kind: str, name: str) -> None:
        self.kind, self.name = kind, name
        self.is_vector = kind.startswith("<")
        self.element = kind.rstrip(">").rpartition(" ")[2]

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A value of the running code is not known yet. Use `when` or `where`.")

    def with_element(self, element: str) -> str:
        return vector_of(element) if self.is_vector else element

    def cast(self, instruction: str, element: str) -> Expr:
        kind = self.with_element(element)
        return emit(kind, f"{instruction} {self} to {kind}")

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")  # Both round towards zero.
    __and__, __or__, __lshift__, __rshift__ = _operator("and"), _operator("or"), _operator("shl"), _operator("lshr")
    __xor__ = _operator("xor")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")

    def __neg__(self) -> Expr:
        return emit(self.kind, f"fneg {self}") if self.element == FLOAT else 0 - self

    def __abs__(self) -> Expr:
        return intrinsic("fabs", self)


def constant(value: int | float, kind: str) -> Expr:
    element = Expr(kind, "").element
    text = str(int(value)) if element != FLOAT else f"0x{struct.pack('>d', _as_float32(value)).hex()}"
    return Expr(kind, f"splat ({element} {text})" if kind != element else text)


def _as_float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]


def as_expr(value: Number) -> Expr:
    return value if isinstance(value, Expr) else constant(value, FLOAT if type(value) is float else INT)


def splat(value: Number) -> Expr:
    """A vector with `value` in each lane. Integers in vectors have 32 bits."""
    value = as_expr(value)
    if value.is_vector:
        return value
    if value.kind == INT:
        value = value.cast("trunc", "i32")
    kind = vector_of(value.kind)
    first = emit(kind, f"insertelement {kind} poison, {value}, i32 0")
    return shuffle(first, first, [0] * lanes())


def _alike(*values: Number) -> list[Expr]:
    """The values as one type: constants take that of the others, and scalars widen to vectors."""
    known = [value for value in values if isinstance(value, Expr)] or [as_expr(values[0])]
    model = max(known, key=lambda value: value.is_vector)
    widen = splat if model.is_vector else as_expr
    return [widen(value) if isinstance(value, Expr) else constant(value, model.kind) for value in values]


def intrinsic(name: str, *args: Number) -> Expr:
    alike = _alike(*args)
    suffix = f"v{lanes()}f32" if alike[0].is_vector else "f32"
    return call(alike[0].kind, f"llvm.{name}.{suffix}", *alike)


def multiply_add(left: Number, right: Number, added: Number) -> Expr:
    return intrinsic("fmuladd", left, right, added)


def sqrt(value: Expr) -> Expr:
    return intrinsic("sqrt", value)


def where(condition: Expr, if_true: Number, if_false: Number) -> Expr:
    first, second = _alike(if_true, if_false)
    if condition.is_vector:
        first, second = splat(first), splat(second)
    return emit(first.kind, f"select {condition}, {first}, {second}")


def minimum(value: Number, limit: Number) -> Expr:
    """A NaN in `value` stays, and one in `limit` is ignored."""
    value, limit = _alike(value, limit)
    return where(value > limit, limit, value)


def maximum(value: Number, limit: Number) -> Expr:
    """A NaN in `value` stays, and one in `limit` is ignored."""
    value, limit = _alike(value, limit)
    return where(value < limit, limit, value)


def ceil_div(value: Expr, divisor: Index) -> Expr:
    return (value + divisor - 1) // divisor


def _numbers(numbers: Sequence[int]) -> Expr:
    return Expr(vector_of("i32", len(numbers)), f"<{', '.join(f'i32 {number}' for number in numbers)}>")


def lane_numbers() -> Expr:
    return _numbers(range(lanes()))


def shuffle(first: Expr, second: Expr, picks: Sequence[int]) -> Expr:
    """The lanes with these numbers, counting through `first` and on through `second`."""
    return emit(vector_of(first.element, len(picks)), f"shufflevector {first}, {second}, {_numbers(picks)}")


def allocate(kind: str, count: int = 1) -> Expr:
    """The address of room on the stack."""
    name = f"%{Function.current.name()}"
    Function.current.allocations.append(f"{name} = alloca {kind}, i64 {count}, align 64")
    return Expr(ADDRESS, name)


class Variable:
    """A value that a loop or a condition may change."""

    def __init__(self, initial: Number) -> None:
        self._kind = as_expr(initial).kind
        self._address = allocate(self._kind)
        self.set(initial)

    def get(self) -> Expr:
        return emit(self._kind, f"load {self._kind}, {self._address}")

    def set(self, value: Number) -> None:
        statement(f"store {as_expr(value)}, {self._address}")


def _begin(label: str) -> None:
    statement(f"br label %{label}\n{label}:")


@contextlib.contextmanager
def when(condition: Expr) -> Iterator[None]:
    inside, after = Function.current.name(), Function.current.name()
    statement(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
    yield
    _begin(after)


def loop(start: Index, stop: Index | Variable, step: Index = 1) -> Iterator[Expr]:
    """`for index in loop(...)` writes a loop like one over `range`. Its body must not be left early."""
    counter, head = Variable(start), Function.current.name()
    _begin(head)
    index = counter.get()
    with when(index < (stop.get() if isinstance(stop, Variable) else stop)):
        yield index
        counter.set(index + step)
        statement(f"br label %{head}\n{Function.current.name()}:")


def spans(length: Expr, width: int | None = None) -> Iterator[tuple[Expr, Expr | None]]:
    """Loop over `length` elements a vector at a time. Gives the start, and the count for a last, partial vector."""
    width = width or lanes()
    whole = length - length % width
    for start in loop(0, whole, width):
        yield start, None
    with when(whole < length):
        yield whole, length - whole

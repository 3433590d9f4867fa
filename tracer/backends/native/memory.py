"""Loads and stores for the vector language. Numbers of every dtype become float32 on the way in."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tracer.backends.native.language import (
    ADDRESS,
    FLOAT,
    INT,
    Expr,
    Index,
    Variable,
    allocate,
    as_expr,
    call,
    constant,
    emit,
    lane_numbers,
    lanes,
    minimum,
    splat,
    statement,
    target,
    vector_of,
    when,
    where,
)

LINE = 64  # Bytes in a cache line.
_STORED_AS = {torch.float32: FLOAT, torch.bfloat16: "i16", torch.float16: "half", torch.bool: "i8", torch.int8: "i8"}


def _widen(stored: Expr, dtype: torch.dtype) -> Expr:
    if dtype is torch.bfloat16:
        return (stored.cast("zext", "i32") << 16).cast("bitcast", FLOAT)
    if dtype is torch.float16:
        return stored.cast("fpext", FLOAT)
    return stored if dtype is torch.float32 else stored.cast("sitofp", FLOAT)


def _narrow(value: Expr, dtype: torch.dtype) -> Expr:
    if dtype is torch.bfloat16:
        bits = value.cast("bitcast", "i32")
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return where(value.differs(value), 0x7FC0, nearest_even).cast("trunc", "i16")
    return value.cast("fptrunc", "half") if dtype is torch.float16 else value


def rounded(value: Expr, dtype: torch.dtype) -> Expr:
    """`value` as it would be after a stay in a tensor of `dtype`."""
    return _widen(_narrow(value, dtype), dtype)


def first_lanes(count: Index) -> Expr:
    return lane_numbers() < minimum(count, lanes())


class Pointer:
    """The address of an element, with any alignment. A `count` limits an access to that many lanes."""

    def __init__(self, address: Expr, dtype: torch.dtype) -> None:
        self.address, self.dtype = address, dtype
        self._element = _STORED_AS[dtype]

    def __add__(self, elements: Index) -> Pointer:
        return Pointer(emit(ADDRESS, f"getelementptr {self._element}, {self.address}, {as_expr(elements)}"), self.dtype)

    def as_words(self) -> Pointer:
        """The same memory as 32-bit words, which loads and stores move unchanged."""
        return Pointer(self.address, torch.float32)

    def scalar(self) -> Expr:
        return _widen(emit(self._element, f"load {self._element}, {self.address}, align 1"), self.dtype)

    def broadcast(self) -> Expr:
        return splat(self.scalar())

    def load(self, count: Index | None = None) -> Expr:
        """A vector, with zeros past `count`."""
        return _widen(self.load_bits(count), self.dtype)

    def load_bits(self, count: Index | None = None) -> Expr:
        kind = vector_of(self._element)
        if count is None:
            return emit(kind, f"load {kind}, {self.address}, align 1")
        if target().has_masks:
            return self._masked("load", self.address, first_lanes(count))
        result = Variable(Expr(kind, "zeroinitializer"))
        with when(as_expr(count) >= lanes()):
            result.set(self.load_bits())
        with when(as_expr(count) < lanes()):
            result.set(self._masked("load", self.address, first_lanes(count)))
        return result.get()

    def load_where(self, mask: Expr) -> Expr:
        return _widen(self._masked("load", self.address, mask), self.dtype)

    def gather(self, offsets: Expr, mask: Expr) -> Expr:
        addresses = emit(vector_of(ADDRESS), f"getelementptr {self._element}, {self.address}, {offsets}")
        return _widen(self._masked("gather", addresses, mask), self.dtype)

    def _masked(self, access: str, address: Expr, mask: Expr) -> Expr:
        kind = vector_of(self._element)
        name = f"llvm.masked.{access}.{self._suffix()}.{f'v{lanes()}' * address.is_vector}p0"
        return call(kind, name, address, constant(1, "i32"), mask, Expr(kind, "zeroinitializer"))

    def _suffix(self) -> str:
        return f"v{lanes()}{ {FLOAT: 'f32', 'half': 'f16'}.get(self._element, self._element) }"

    def store(self, value: Expr, count: Index | None = None) -> None:
        """Store a vector or a scalar."""
        self.store_bits(_narrow(value, self.dtype), count)

    def store_bits(self, bits: Expr, count: Index | None = None) -> None:
        if count is None:
            statement(f"store {bits}, {self.address}, align 1")
        elif target().has_masks:
            self._store_first(bits, count)
        else:
            with when(as_expr(count) >= lanes()):
                self.store_bits(bits)
            with when(as_expr(count) < lanes()):
                self._store_first(bits, count)

    def _store_first(self, bits: Expr, count: Index) -> None:
        name = f"llvm.masked.store.{self._suffix()}.p0"
        call("void", name, bits, self.address, constant(1, "i32"), first_lanes(count))

    def stream_bits(self, bits: Expr) -> None:
        """Store a vector past the caches, which spares reading its line first. `finish_streams` must follow."""
        size = lanes() * self.dtype.itemsize
        is_aligned = (self.address.cast("ptrtoint", INT) % size).equals(0)
        with when(is_aligned):
            statement(f"store {bits}, {self.address}, align {size}, !nontemporal !{{i32 1}}")
            keep_in_memory()  # Or LLVM merges the two stores into a plain one.
        with when(is_aligned.equals(False)):
            self.store_bits(bits)

    def prefetch(self, level: int = 2) -> None:
        """Ask for this line to be brought into the cache of this level. The address need not be valid."""
        call("void", "llvm.prefetch.p0", self.address, *(constant(option, "i32") for option in (0, 4 - level, 1)))


class Array:
    """A tensor as running code sees it: a pointer, sizes and strides."""

    def __init__(self, start: Pointer, shape: Sequence[Index], stride: Sequence[Index]) -> None:
        self.start, self.dtype = start, start.dtype
        self.shape, self.stride = [*map(as_expr, shape)], [*map(as_expr, stride)]

    def at(self, *indices: Index) -> Pointer:
        """The element at these leading indices."""
        pointer = self.start
        for index, stride in zip(indices, self.stride, strict=False):
            pointer += stride * index
        return pointer

    def part(self, *indices: Index) -> Array:
        return Array(self.at(*indices), self.shape[len(indices) :], self.stride[len(indices) :])

    def as_words(self) -> Array:
        """A matrix of 16-bit numbers as one of pairs. Its width and row stride must be even."""
        return Array(self.start.as_words(), (self.shape[0], self.shape[1] // 2), (self.stride[0] // 2, 1))


def keep_in_memory() -> None:
    """The compiler may move no load or store past this point. It costs no instruction."""
    statement('fence syncscope("singlethread") seq_cst')


def finish_streams() -> None:
    call("void", "llvm.x86.sse.sfence")


def local(*shape: int) -> Array:
    """An uninitialised float32 array on this thread's stack."""
    stride = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return Array(Pointer(allocate(FLOAT, math.prod(shape)), torch.float32), shape, stride)

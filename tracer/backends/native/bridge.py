"""The two built-in functions that stand between Python and the stages. They are machine code too.

After a product has streamed its weight through the cache, each attribute that Python reads from a tensor costs several
cache misses. So `describe` reads them in one call, through the stable C interfaces of CPython and of torch.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import os
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tracer import torch_private
from tracer.backends.native import compiler
from tracer.backends.native.language import (
    ADDRESS,
    INT,
    Expr,
    Index,
    Variable,
    allocate,
    as_expr,
    call,
    constant,
    emit,
    loop,
    statement,
    when,
)
from tracer.backends.native.processor import Processor

ARGUMENTS, SLOTS = Expr(ADDRESS, "%arguments"), Expr(ADDRESS, "%slots")
STAGE_PARAMETERS = ARGUMENTS, SLOTS, Expr(INT, "%thread"), Expr(INT, "%threads")
# A program is the number of threads, the number of stages, and the stages. Each stage is the address of its code, its
# length, whether the threads wait for each other before it, and its arguments. All are 64-bit words.
STAGE_HEADER = 3
TENSOR_TYPES = torch.Tensor, torch.nn.Parameter
_NAMED_TYPES = type(None), bool, str, types.FunctionType  # Their identity stands for their value.
_MOST_ITEMS, _MOST_DIMENSIONS = 128, 8

_CALL = Expr(ADDRESS, "%call")  # The address of a program, whether no stage has given up, and then the slots.
_FASTCALL = Expr(ADDRESS, "%self"), Expr(ADDRESS, "%args"), Expr(INT, "%count")
_METH_FASTCALL = 0x80


def word_address(words: Expr, index: Index) -> Expr:
    return emit(ADDRESS, f"getelementptr i64, {words}, {as_expr(index)}")


def word(words: Expr, index: Index, kind: str = INT) -> Expr:
    return emit(kind, f"load {kind}, {word_address(words, index)}, align 1")


def give_up() -> None:
    """Leave the call to torch, for values that a stage would not treat as torch does. No operand may have changed."""
    statement(f"store i64 0, {word_address(SLOTS, -1)}")


class _Words:
    """A list of words on the stack."""

    def __init__(self, room: int) -> None:
        self.start, self.length = allocate(INT, room), Variable(0)

    def append(self, value: Index) -> None:
        statement(f"store {as_expr(value)}, {word_address(self.start, self.length.get())}")
        self.length.set(self.length.get() + 1)

    def as_bytes(self) -> Expr:
        return call(ADDRESS, "PyBytes_FromStringAndSize", self.start, self.length.get() * 8)


def _offset(which: int) -> int:
    offsets = torch_private.tensor_offsets()
    assert offsets
    return offsets[which] // 8


def _field(tensor: Expr, name: str, kind: str = INT) -> Expr:
    """A property of a tensor object. It is zero where torch has none to give."""
    found = allocate(INT)
    statement(f"store i64 0, {found}")
    call("i32", f"aoti_torch_get_{name}", word_address(tensor, _offset(0)), found)
    return word(found, 0, kind)


def _return_nothing_if(condition: Expr) -> None:
    with when(condition):
        _return(call(ADDRESS, "PyTuple_New", as_expr(0)))


def _return(result: Expr) -> None:
    statement(f"ret {result}\nafter.{result.name[1:]}:")


def _describe() -> None:
    """describe(types, arguments): bytes that are equal for equal layouts, and the addresses of the tensors; or ().

    Nested tuples are read level by level. `types` holds the addresses of the types that it takes.
    """
    table = call(ADDRESS, "PyBytes_AsString", word(_FASTCALL[1], 0, ADDRESS))
    items, key, addresses = _Words(_MOST_ITEMS), _Words(_MOST_ITEMS * (4 + 2 * _MOST_DIMENSIONS)), _Words(_MOST_ITEMS)
    items.append(word(_FASTCALL[1], 1))
    for place in loop(0, items.length):
        item = word(items.start, place, ADDRESS)
        cls = word(item, object.__basicsize__ // 8 - 1)
        is_tuple, is_int, is_float, *others = (cls.equals(word(table, index)) for index in range(len(_types())))
        is_tensor = functools.reduce(operator.or_, others[: len(TENSOR_TYPES)])
        is_named = functools.reduce(operator.or_, others[len(TENSOR_TYPES) :])
        _return_nothing_if((is_tuple | is_int | is_float | is_tensor | is_named).equals(False))
        key.append(cls)
        with when(is_named):
            key.append(item)
        with when(is_float):
            key.append(call("double", "PyFloat_AsDouble", item))
        with when(is_int):
            overflow = allocate("i32")
            key.append(call(INT, "PyLong_AsLongLongAndOverflow", item, overflow))
            _return_nothing_if(word(overflow, 0, "i32").differs(0))
        with when(is_tuple):
            length = call(INT, "PyTuple_Size", item)
            _return_nothing_if(items.length.get() + length > _MOST_ITEMS)
            key.append(length)
            for index in loop(0, length):
                items.append(call(ADDRESS, "PyTuple_GetItem", item, index))
        with when(is_tensor):
            _describe_tensor(item, key, addresses)
    pair = call(ADDRESS, "PyTuple_New", as_expr(2))
    with when(pair.cast("ptrtoint", INT).differs(0)):
        for position, part in enumerate((key.as_bytes(), addresses.as_bytes())):
            with when(part.cast("ptrtoint", INT).equals(0)):  # Out of memory, and the error is set.
                _return(part)
            call("i32", "PyTuple_SetItem", pair, as_expr(position), part)
    _return(pair)


def _describe_tensor(tensor: Expr, key: _Words, addresses: _Words) -> None:
    rank = _field(tensor, "dim")
    # The CPU and the strided layout are both number 0.
    _return_nothing_if(
        (_field(tensor, "device_type") | _field(tensor, "layout")).differs(0) | (rank > _MOST_DIMENSIONS)
    )
    address, sizes, strides = (_field(tensor, name) for name in ("data_ptr", "sizes", "strides"))
    _return_nothing_if(
        address.equals(0) | sizes.equals(0) | strides.equals(0)
    )  # It is empty, or its storage was freed.
    addresses.append(address)
    key.append(_field(tensor, "dtype"))
    key.append(word(word(tensor, _offset(0), ADDRESS), _offset(1)))  # They tell of a pending negation, for one.
    key.append(rank)
    for dim in loop(0, rank):
        for numbers in (sizes, strides):
            key.append(word(numbers.cast("inttoptr", ADDRESS), dim))


def _types() -> tuple[type, ...]:
    return tuple, int, float, *TENSOR_TYPES, *_NAMED_TYPES


def _run_stages(work: Expr, number: Expr, count: Expr) -> None:
    program, place = word(work, 0, ADDRESS), Variable(2)
    for _ in loop(0, word(program, 1)):
        stage = word_address(program, place.get())
        with when(word(stage, 2).differs(0) & (count > 1)):
            call("void", "GOMP_barrier")
        call("void", word(stage, 0, ADDRESS), word_address(stage, STAGE_HEADER), word_address(work, 2), number, count)
        place.set(place.get() + word(stage, 1))


def _worker() -> None:
    _run_stages(_CALL, *(call("i32", f"omp_get_{name}").cast("sext", INT) for name in ("thread_num", "num_threads")))


def _launch() -> None:
    """launch(worker, program, workspace, addresses, results): run a program in one parallel region, without the GIL.

    It returns False if a stage gave up.
    """
    worker, program, workspace, addresses, results = (word(_FASTCALL[1], index, ADDRESS) for index in range(5))
    work = _Words(3 + 2 * _MOST_ITEMS)
    work.append(call(ADDRESS, "PyBytes_AsString", program))
    work.append(1)
    work.append(call(INT, "PyLong_AsLongLong", workspace))
    operands = call(ADDRESS, "PyBytes_AsString", addresses)
    for index in loop(0, call(INT, "PyBytes_Size", addresses) // 8):
        work.append(word(operands, index))
    for index in loop(0, call(INT, "PyList_Size", results)):
        work.append(_field(call(ADDRESS, "PyList_GetItem", results, index), "data_ptr"))
    threads, function = word(word(work.start, 0, ADDRESS), 0), call(INT, "PyLong_AsLongLong", worker)
    interpreter = call(ADDRESS, "PyEval_SaveThread")
    with when(threads.equals(1)):  # OpenMP is not entered at all, so this is safe after a fork.
        _run_stages(work.start, as_expr(0), as_expr(1))
    with when(threads > 1):
        call("void", "GOMP_parallel", function, work.start, threads.cast("trunc", "i32"), constant(0, "i32"))
    call("void", "PyEval_RestoreThread", interpreter)
    _return(call(ADDRESS, "PyBool_FromLong", word(work.start, 1)))


class Bridge(NamedTuple):
    describe: Callable[[tuple[Any, ...]], tuple[bytes, ...]]
    launch: Callable[[bytes, int, bytes, list[torch.Tensor]], bool]


_definitions: list[object] = []  # CPython keeps pointers to them.


def _builtin(processor: Processor, write: Callable[[], None], first_argument: object) -> Any:
    variant = repr((torch_private.tensor_offsets(), object.__basicsize__))
    address = compiler.address_of(processor, write, write.__name__.strip("_"), variant, _FASTCALL, ADDRESS)
    name = ctypes.create_string_buffer(write.__name__.strip("_").encode())
    definition = (ctypes.c_size_t * 4)(ctypes.addressof(name), address, _METH_FASTCALL, 0)
    _definitions.append((name, definition))
    create = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    return functools.partial(create(ctypes.addressof(definition), None, None), first_argument)


@functools.cache
def bridge(processor: Processor) -> Bridge | None:
    """None where this torch or this system cannot run our kernels."""
    if torch_private.tensor_offsets() is None or not os.path.exists(torch_private.CPU_LIBRARY):
        return None
    try:
        worker = compiler.address_of(processor, _worker, "worker", "", [_CALL])
        table = b"".join(id(cls).to_bytes(8, "little") for cls in _types())
        return Bridge(_builtin(processor, _describe, table), _builtin(processor, _launch, worker))
    except compiler.Unsupported:
        return None

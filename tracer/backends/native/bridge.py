"""The two built-in functions that stand between Python and the stages. They are machine code too.

After a product has streamed its weight through the cache, each attribute that Python reads from a tensor costs several
cache misses. So `describe` reads them in one call, through the stable C interfaces of CPython and of torch.
"""

from __future__ import annotations

import ctypes
import functools
import operator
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

_CALL = Expr(ADDRESS, "%call")  # The address of a program, and then the slots.
_FASTCALL = Expr(ADDRESS, "%self"), Expr(ADDRESS, "%args"), Expr(INT, "%count")
_METH_FASTCALL = 0x80
_OF_TORCH = (
    *("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads"),
    *(f"aoti_torch_get_{name}" for name in ("data_ptr", "device_type", "dim", "dtype", "layout", "sizes", "strides")),
)
_OF_PYTHON = (
    *("PyBytes_AsString", "PyBytes_FromStringAndSize", "PyBytes_Size", "PyEval_RestoreThread", "PyEval_SaveThread"),
    *("PyFloat_AsDouble", "PyList_GetItem", "PyList_Size", "PyLong_AsLongLong", "PyLong_AsLongLongAndOverflow"),
    *("PyTuple_GetItem", "PyTuple_New", "PyTuple_SetItem", "PyTuple_Size"),
)


def word_address(words: Expr, index: Index) -> Expr:
    return emit(ADDRESS, f"getelementptr i64, {words}, {as_expr(index)}")


def word(words: Expr, index: Index, kind: str = INT) -> Expr:
    return emit(kind, f"load {kind}, {word_address(words, index)}, align 1")


def _external(kind: str, name: str, *args: Expr) -> Expr:
    return call(kind, compiler.SYMBOL_PREFIX + name, *args)


class _Words:
    """A list of words on the stack."""

    def __init__(self, room: int) -> None:
        self.start, self.length = allocate(INT, room), Variable(0)

    def append(self, value: Index) -> None:
        statement(f"store {as_expr(value)}, {word_address(self.start, self.length.get())}")
        self.length.set(self.length.get() + 1)

    def as_bytes(self) -> Expr:
        return _external(ADDRESS, "PyBytes_FromStringAndSize", self.start, self.length.get() * 8)


def _offset(which: int) -> int:
    offsets = torch_private.tensor_offsets()
    assert offsets
    return offsets[which] // 8


def _field(tensor: Expr, name: str, kind: str = INT) -> Expr:
    """A property of a tensor object. It is zero where torch has none to give."""
    found = allocate(INT)
    statement(f"store i64 0, {found}")
    _external("i32", f"aoti_torch_get_{name}", word_address(tensor, _offset(0)), found)
    return word(found, 0, kind)


def _return_nothing_if(condition: Expr) -> None:
    with when(condition):
        _return(_external(ADDRESS, "PyTuple_New", as_expr(0)))


def _return(result: Expr) -> None:
    statement(f"ret {result}\nafter.{result.name[1:]}:")


def _describe() -> None:
    """describe(types, arguments): bytes that are equal for equal layouts, and the addresses of the tensors; or ().

    Nested tuples are read level by level. `types` holds the addresses of the types that it takes.
    """
    table = _external(ADDRESS, "PyBytes_AsString", word(_FASTCALL[1], 0, ADDRESS))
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
            key.append(_external("double", "PyFloat_AsDouble", item))
        with when(is_int):
            overflow = allocate("i32")
            key.append(_external(INT, "PyLong_AsLongLongAndOverflow", item, overflow))
            _return_nothing_if(word(overflow, 0, "i32").differs(0))
        with when(is_tuple):
            length = _external(INT, "PyTuple_Size", item)
            _return_nothing_if(items.length.get() + length > _MOST_ITEMS)
            key.append(length)
            for index in loop(0, length):
                items.append(_external(ADDRESS, "PyTuple_GetItem", item, index))
        with when(is_tensor):
            _describe_tensor(item, key, addresses)
    pair = _external(ADDRESS, "PyTuple_New", as_expr(2))
    with when(pair.cast("ptrtoint", INT).differs(0)):
        for position, part in enumerate((key.as_bytes(), addresses.as_bytes())):
            with when(part.cast("ptrtoint", INT).equals(0)):  # Out of memory, and the error is set.
                _return(part)
            _external("i32", "PyTuple_SetItem", pair, as_expr(position), part)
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
            _external("void", "GOMP_barrier")
        call("void", word(stage, 0, ADDRESS), word_address(stage, STAGE_HEADER), word_address(work, 1), number, count)
        place.set(place.get() + word(stage, 1))


def _worker() -> None:
    _run_stages(
        _CALL, *(_external("i32", f"omp_get_{name}").cast("sext", INT) for name in ("thread_num", "num_threads"))
    )


def _launch() -> None:
    """launch(worker, program, workspace, addresses, results): run a program in one parallel region, without the GIL."""
    worker, program, workspace, addresses, results = (word(_FASTCALL[1], index, ADDRESS) for index in range(5))
    work = _Words(2 + 2 * _MOST_ITEMS)
    work.append(_external(ADDRESS, "PyBytes_AsString", program))
    work.append(_external(INT, "PyLong_AsLongLong", workspace))
    operands = _external(ADDRESS, "PyBytes_AsString", addresses)
    for index in loop(0, _external(INT, "PyBytes_Size", addresses) // 8):
        work.append(word(operands, index))
    for index in loop(0, _external(INT, "PyList_Size", results)):
        work.append(_field(_external(ADDRESS, "PyList_GetItem", results, index), "data_ptr"))
    threads, function = word(word(work.start, 0, ADDRESS), 0), _external(INT, "PyLong_AsLongLong", worker)
    interpreter = _external(ADDRESS, "PyEval_SaveThread")
    with when(threads.equals(1)):  # OpenMP is not entered at all, so this is safe after a fork.
        _run_stages(work.start, as_expr(0), as_expr(1))
    with when(threads > 1):
        _external("void", "GOMP_parallel", function, work.start, threads.cast("trunc", "i32"), constant(0, "i32"))
    _external("void", "PyEval_RestoreThread", interpreter)
    _return_nothing_if(threads > 0)


class Bridge(NamedTuple):
    describe: Callable[[tuple[Any, ...]], tuple[bytes, ...]]
    launch: Callable[[bytes, int, bytes, list[torch.Tensor]], object]


_definitions: list[object] = []  # CPython keeps pointers to them.


def _builtin(processor: Processor, write: Callable[[], None], first_argument: object) -> Any:
    variant = repr((torch_private.tensor_offsets(), object.__basicsize__))
    address = compiler.address_of(processor, write.__name__.strip("_"), variant, _FASTCALL, write, ADDRESS)
    name = ctypes.create_string_buffer(write.__name__.strip("_").encode())
    definition = (ctypes.c_size_t * 4)(ctypes.addressof(name), address, _METH_FASTCALL, 0)
    _definitions.append((name, definition))
    create = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    return functools.partial(create(ctypes.addressof(definition), None, None), first_argument)


@functools.cache
def bridge(processor: Processor) -> Bridge | None:
    """None where this torch or this system cannot run our kernels."""
    library = ctypes.CDLL(torch_private.CPU_LIBRARY)
    functions = {name: getattr(library, name, None) for name in _OF_TORCH}
    functions |= {name: getattr(ctypes.pythonapi, name, None) for name in _OF_PYTHON}
    if None in functions.values() or torch_private.tensor_offsets() is None:
        return None
    compiler.link({name: ctypes.cast(function, ctypes.c_void_p).value for name, function in functions.items()})  # type: ignore[arg-type,misc]
    try:
        worker = compiler.address_of(processor, "worker", "", [_CALL], _worker)
        table = b"".join(id(cls).to_bytes(8, "little") for cls in _types())
        return Bridge(_builtin(processor, _describe, table), _builtin(processor, _launch, worker))
    except compiler.Unsupported:
        return None

"""Runs the stages of a plan on torch's own OpenMP threads, in one parallel region.

A program is a list of 64-bit words. For each stage it has the address of its code, its length in words, whether the
threads wait for each other before it, and its arguments. A call is the address of a program
and the addresses of the operands.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from tracer import torch_private
from tracer.backends.native import compiler
from tracer.backends.native.language import (
    ADDRESS,
    INT,
    Expr,
    Index,
    Variable,
    as_expr,
    call,
    constant,
    emit,
    loop,
    when,
)
from tracer.backends.native.processor import Processor

ARGUMENTS, SLOTS = Expr(ADDRESS, "%arguments"), Expr(ADDRESS, "%slots")
STAGE_PARAMETERS = ARGUMENTS, SLOTS, Expr(INT, "%thread"), Expr(INT, "%threads")
STAGE_HEADER = 3
_OPENMP = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
_CALL = Expr(ADDRESS, "%call")
# A program starts with the functions of _OPENMP and then these.
_WORKER, _THREADS, _STAGES, _FIRST_STAGE = range(len(_OPENMP), len(_OPENMP) + 4)


def word_address(words: Expr, index: Index) -> Expr:
    return emit(ADDRESS, f"getelementptr i64, {words}, {as_expr(index)}")


def word(words: Expr, index: Index, kind: str = INT) -> Expr:
    return emit(kind, f"load {kind}, {word_address(words, index)}, align 1")


def _openmp(program: Expr, name: str) -> Expr:
    return word(program, _OPENMP.index(name), ADDRESS)


def _run_stages(number: Expr, count: Expr) -> None:
    program, place = word(_CALL, 0, ADDRESS), Variable(_FIRST_STAGE)
    for _ in loop(0, word(program, _STAGES)):
        stage = word_address(program, place.get())
        with when(word(stage, 2).differs(0) & (count > 1)):
            call("void", _openmp(program, "GOMP_barrier"))
        call("void", word(stage, 0, ADDRESS), word_address(stage, STAGE_HEADER), word_address(_CALL, 1), number, count)
        place.set(place.get() + word(stage, 1))


def _worker() -> None:
    program = word(_CALL, 0, ADDRESS)
    _run_stages(*(call("i32", _openmp(program, name)).cast("sext", INT) for name in _OPENMP[2:]))


def _launcher() -> None:
    program = word(_CALL, 0, ADDRESS)
    count = word(program, _THREADS)
    with when(count.equals(1)):  # OpenMP is not entered at all, so this is safe after a fork.
        _run_stages(as_expr(0), as_expr(1))
    with when(count > 1):
        worker, flags = word(program, _WORKER, ADDRESS), constant(0, "i32")
        call("void", _openmp(program, "GOMP_parallel"), worker, _CALL, count.cast("trunc", "i32"), flags)


@functools.cache
def launcher(processor: Processor) -> tuple[Callable[[bytes], None], list[int]]:
    """The function that runs a call without the GIL, and the words that each program starts with."""
    library = ctypes.CDLL(torch_private.CPU_LIBRARY)
    if not all(hasattr(library, name) for name in _OPENMP):
        raise compiler.Unsupported
    functions = [ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in _OPENMP]
    worker = compiler.address_of(processor, "worker", "", [_CALL], _worker)
    launch = compiler.address_of(processor, "launcher", "", [_CALL], _launcher)
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(launch), [*functions, worker]

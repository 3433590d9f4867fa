"""Allocating large results."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable

from torch import Tensor

_HUGE_PAGE = 2 << 20


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def new_result(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`. Linux is asked to back a large one with huge pages, which saves 511 faults in 512."""
    result = like.new_empty(shape)
    if (size := result.nbytes) >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -result.data_ptr() % _HUGE_PAGE
        _madvise()(result.data_ptr() + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return result

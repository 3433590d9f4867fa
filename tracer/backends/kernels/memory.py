"""Allocating large results, and giving freed memory back."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
import time
from collections.abc import Callable

from torch import Tensor

_HUGE_PAGE = 2 << 20
_PAUSE_PER_TRIM = 20  # Times what the last one took.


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


class HeapTrimmer:
    """Kernels that take turns leave holes of many sizes in glibc's heap, which would all count as the process's."""

    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
        self._due = 0.0
        self._most_pages = 0

    def trim_if_due(self) -> None:
        """What is handed back must be faulted in again, so this waits until the process reaches a new size."""
        if self._trim and (start := time.perf_counter()) >= self._due and (pages := _own_pages()) > self._most_pages:
            self._trim(ctypes.c_size_t(0))
            end = time.perf_counter()
            self._most_pages, self._due = pages, end + _PAUSE_PER_TRIM * (end - start)


def _own_pages() -> int:
    """Those in memory that no file backs."""
    try:
        with open("/proc/self/statm", "rb") as counts:
            _, resident, of_files, *_ = map(int, counts.read().split())
    except OSError:
        return 0
    return resident - of_files

"""Memory that is cheap to touch for the first time."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from tracer import torch_private

_HUGE_PAGE = 2 << 20
LARGE = 2 * _HUGE_PAGE  # Bytes. Wherever it starts, this much holds a whole huge page.


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def _ask_for_huge_pages(tensor: Tensor) -> Tensor:
    """That saves 511 page faults in 512. Linux is free to refuse."""
    skipped = -tensor.data_ptr() % _HUGE_PAGE
    if (size := (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE) > 0:
        _madvise()(tensor.data_ptr() + skipped, size, mmap.MADV_HUGEPAGE)
    return tensor


def empty_on_huge_pages(shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return _ask_for_huge_pages(torch_private.empty_strided(shape, stride, dtype))


def mapped(size: int) -> Tensor:
    """Bytes apart from the heap, which go back to the system when they are freed."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return _ask_for_huge_pages(torch.frombuffer(memory, dtype=torch.uint8))

"""Memory that is cheap to touch for the first time."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from tracer import torch_private

_HUGE_PAGE = 2 << 20
LARGE = 2 * _HUGE_PAGE  # Bytes. Wherever it starts, this much holds a whole huge page.
_RECYCLED = range(16 << 20, 128 << 20)  # Bytes. The C library recycles smaller blocks itself.
_latest: collections.deque[torch.UntypedStorage] = collections.deque(maxlen=2)  # A loop holds one and makes the next.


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
    tensor = torch_private.empty_strided(shape, stride, dtype)
    if tensor.nbytes in _RECYCLED:
        _recycle_into(tensor.untyped_storage())
    return _ask_for_huge_pages(tensor)


def _recycle_into(new: torch.UntypedStorage) -> None:
    """Give `new` the memory of an earlier result of its size that nothing refers to any more. Free the other such.

    A virtual machine hands idle pages back to its host, and fetching them again takes as long as a product does.
    """
    with contextlib.suppress(IndexError):  # Another thread took the rest.
        for _ in range(len(_latest)):
            holder = [_latest.popleft()]
            if not torch_private.is_sole_owner(holder):
                _latest.extend(holder)
            elif holder[0].nbytes() == new.nbytes() and holder[0].resizable() and not holder[0].is_shared():
                torch_private.swap_memory(new, holder[0])
    _latest.append(new)


@functools.cache
def expect_growing_results() -> None:
    """Free one untouched block of 31 MiB.

    glibc maps fresh pages for any block that is larger than all it has seen freed, up to 32 MiB. A cache that grows
    with each token always is, so it would never reuse the memory of the one before.
    """
    torch_private.empty_strided((31 << 20,), (1,), torch.uint8)


def mapped(size: int) -> Tensor:
    """Bytes apart from the heap, which go back to the system when they are freed."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return _ask_for_huge_pages(torch.frombuffer(memory, dtype=torch.uint8))

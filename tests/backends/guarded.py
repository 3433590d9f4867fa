"""Runs a kernel on tensors that touch unreadable pages, and holds its result against eager's and float64's."""

import ctypes
import math
import mmap
from unittest import mock

import torch

from tests.backends.kit import assert_same_layout
from tracer import pytree, torch_private
from tracer.backends.native import pages, plan

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(shape, stride, dtype, side="end", gap=0):
    """An uninitialised tensor whose first or last byte is `gap` bytes from a page that ends the process if touched."""
    size = dtype.itemsize * (1 + sum((extent - 1) * step for extent, step in zip(shape, stride, strict=True)))
    inside = -(-(size + gap) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, inside + 2 * mmap.PAGESIZE)
    memory.write(b"\xff" * len(memory))  # NaN in every dtype, so a read of what was never written shows.
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert not _protect(start, mmap.PAGESIZE, 0) and not _protect(start + mmap.PAGESIZE + inside, mmap.PAGESIZE, 0)
    offset = mmap.PAGESIZE + (inside - size - gap if side == "end" else gap)
    return torch.frombuffer(memory, dtype=dtype, count=size // dtype.itemsize, offset=offset).as_strided(shape, stride)


def _moved(tensor, side, gap):
    if not tensor.numel():
        return tensor
    copy = fenced(tensor.shape, tensor.stride(), tensor.dtype, side, gap)
    once = tuple(slice(None) if step else slice(1) for step in tensor.stride())
    copy[once] = tensor[once]
    return copy


def _on_tensors(change, nest):
    return pytree.tree_map(lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, nest)


def with_torchs_calls(kernel, *args, **kwargs):
    with mock.patch.object(plan, "_bridge", lambda: None):
        return kernel(*args, **kwargs)


def natively(kernel, *args, **kwargs):
    """Fails if the kernel leaves the work to torch, unless it does so on meeting a huge number or a NaN."""
    native, finished = plan._bridge(), []
    watched = native._replace(launch=lambda *parts: finished.append(native.launch(*parts)) or finished[-1])
    with mock.patch.object(plan, "_plans", {}), mock.patch.object(plan, "_bridge", lambda: watched):
        result = kernel(*args, **kwargs)
        assert plan._plans and all(made.program for made in plan._plans.values())
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    assert all(finished) or not all((tensor.double().abs() < 1e15).all() for tensor in tensors)
    return result


def assert_left_to_torch(kernel, *args, **kwargs):
    ours, theirs = kernel(*args, **kwargs), with_torchs_calls(kernel, *args, **kwargs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def assert_alike_on_any_threads(kernel, *args, **kwargs):
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(natively(kernel, *args, **kwargs))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def _fenced_call(kernel, args, kwargs, side, gap):
    args, kwargs = _on_tensors(lambda tensor: _moved(tensor, side, gap), (args, kwargs))
    with (
        mock.patch.object(torch_private, "empty_strided", lambda *layout: fenced(*layout, side)),
        mock.patch.object(plan, "_MOST_KEPT_BYTES", 0),
        mock.patch.object(plan, "_workspace", plan._Workspace()),
        mock.patch.object(pages, "mapped", lambda size: fenced((size,), (1,), torch.uint8, side)),
    ):
        return pytree.tree_leaves(natively(kernel, *args, **kwargs))


def check(kernel, *args, exact=None, **kwargs):
    """`exact` is the formula for float64, where the kernel's own calls of torch would not keep that precision."""
    eager = pytree.tree_leaves(with_torchs_calls(kernel, *args, **kwargs))
    wide_args, wide_kwargs = _on_tensors(lambda x: x.double() if x.is_floating_point() else x, (args, kwargs))
    wide = pytree.tree_leaves((exact or kernel)(*wide_args, **wide_kwargs))
    results = [_fenced_call(kernel, args, kwargs, *place) for place in (("end", 0), ("start", 0), ("end", 3))]
    for ours, again, misaligned, theirs, truth in zip(*results, eager, wide, strict=True):
        assert_same_layout(ours, theirs)
        for other in (again, misaligned):
            torch.testing.assert_close(other, ours, rtol=0, atol=0, equal_nan=True)
        for kind in (torch.isnan, torch.isposinf, torch.isneginf):
            assert torch.equal(kind(ours), kind(theirs))
        finite = theirs.isfinite() & truth.isfinite()
        our_error, their_error = ((result[finite] - truth[finite]).norm() for result in (ours, theirs))
        # A few elements do not average out, so those get the slack of about one rounding.
        slack = torch.finfo(ours.dtype).eps * truth[finite].norm() * 4 / math.sqrt(max(1, finite.sum()))
        assert our_error <= 1.5 * their_error + slack, f"{our_error / their_error:.2f} times eager's error"

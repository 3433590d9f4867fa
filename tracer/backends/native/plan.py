"""Plans: for one kernel and one layout of its operands, the stages to run and the results to allocate.

A planner checks the operands and adds stages. It runs once for each layout, and each call looks its plan up by the
dtype, sizes and strides of every operand, so no address is used on the strength of an earlier call's checks.
"""

from __future__ import annotations

import array
import contextlib
import functools
import math
import mmap
import struct
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tracer import torch_private
from tracer.backends.native import compiler, launch
from tracer.backends.native.compiler import Unsupported
from tracer.backends.native.language import ADDRESS, FLOAT, Expr, emit
from tracer.backends.native.memory import LINE, Array, Pointer
from tracer.backends.native.operand import Operand, dense_strides, require
from tracer.backends.native.processor import Processor, processor

MOST_PLANS = 1024
_WORK_PER_THREAD = 1 << 15  # Multiplications or elements. With less, waking a thread costs more than it saves.
_MOST_KEPT_BYTES = 32 << 20  # Of the workspace that a thread keeps between calls.
_WORKSPACE = 0  # Its slot. Those of the operands follow, and then those of the results.


class Plan:
    """The stages of one kernel call. A stage is a function in the vector language that every thread runs."""

    def __init__(self, target: Processor, most_threads: int, operands: int) -> None:
        self.processor, self.most_threads = target, most_threads
        self.results: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = []
        self.workspace_bytes = self._used_bytes = 0
        self._operands, self._work, self._stages = operands, 0, 0
        self._words: list[int] = []

    def result(self, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int] | None = None) -> Operand:
        """A new tensor, which the call returns."""
        shape, stride = tuple(shape), tuple(stride or dense_strides(shape))
        self.results.append((shape, stride, dtype))
        return Operand(self._operands + len(self.results), dtype, shape, stride)

    def temporary(self, dtype: torch.dtype, *shape: int) -> Operand:
        offset = self._used_bytes
        self._used_bytes += -(-math.prod(shape) * dtype.itemsize // LINE) * LINE
        self.workspace_bytes = max(self.workspace_bytes, self._used_bytes)
        return Operand(_WORKSPACE, dtype, shape, dense_strides(shape), offset)

    @contextlib.contextmanager
    def reusing_temporaries(self) -> Iterator[None]:
        """Later temporaries take the place of those made inside, so the next stage must wait."""
        before = self._used_bytes
        yield
        self._used_bytes = before

    def per_thread(self, floats: int) -> Operand:
        """A temporary with a row for each thread."""
        return self.temporary(torch.float32, self.most_threads, -(-floats // LINE) * LINE)

    def add(self, stage: Callable[..., None], *args: Any, work: int, waits: bool = True) -> None:
        """Operands, ints and floats reach the stage at run time; code is compiled for each value of the others.

        Unless `waits` is false, the stage starts when all threads have finished the earlier ones.
        """
        words: list[int] = []
        code = _stage_address(self.processor, stage, _encode(args, words))
        self._words += (code, launch.STAGE_HEADER + len(words), waits and self._stages > 0, *words)
        self._work += work
        self._stages += 1

    def finish(self) -> None:
        self.launch, header = launch.launcher(self.processor)
        threads = max(1, min(self.most_threads, self._work // _WORK_PER_THREAD))
        self._program = array.array("q", [*header, threads, self._stages, *self._words])
        call = struct.Struct(f"{2 + self._operands + len(self.results)}Q")
        self.pack = functools.partial(call.pack, self._program.buffer_info()[0])


def _encode(argument: Any, words: list[int]) -> Any:
    """Append the run-time part of an argument to `words`, and return the part that its code depends on."""
    cls = type(argument)
    if cls is Operand:
        words += (argument.slot, argument.offset, *argument.shape, *argument.stride)
        return Operand, argument.dtype, len(argument.shape)
    if cls is int or cls is float:
        words.append(argument if cls is int else struct.unpack("q", struct.pack("d", argument))[0])
        return (cls,)
    if isinstance(argument, tuple):
        return cls, *[_encode(item, words) for item in argument]
    return argument


def _decode(form: Any, places: Iterator[int]) -> Any:
    """Write the code that reads back what `_encode` stored."""
    if type(form) is not tuple:
        return form
    cls, *parts = form
    if cls is int:
        return launch.word(launch.ARGUMENTS, next(places))
    if cls is float:
        return launch.word(launch.ARGUMENTS, next(places), "double").cast("fptrunc", FLOAT)
    if cls is Operand:
        dtype, rank = parts
        slot, offset, *layout = (_decode((int,), places) for _ in range(2 + 2 * rank))
        start: Expr = emit(ADDRESS, f"getelementptr i8, {launch.word(launch.SLOTS, slot, ADDRESS)}, {offset}")
        return Array(Pointer(start, dtype), layout[:rank], layout[rank:])
    items = [_decode(part, places) for part in parts]
    return tuple(items) if cls is tuple else cls(*items)


@functools.cache
def _stage_address(target: Processor, stage: Callable[..., None], form: Hashable) -> int:
    def write() -> None:
        stage(*_decode(form, iter(range(1 << 20))))

    return compiler.address_of(target, stage.__name__, repr((stage.__module__, form)), launch.STAGE_PARAMETERS, write)


class _Workspace(threading.local):
    """Memory for temporaries. It is mapped apart from the heap, so that its growth leaves no holes there."""

    size = 0
    address = 0

    def grow(self, size: int) -> None:
        memory = _mapped(size)
        self.size = 0  # An interrupt between these lines must not leave a size without its memory.
        self.memory, self.address = memory, memory.data_ptr()
        self.size = size


def _mapped(size: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), dtype=torch.uint8)


_workspace = _Workspace()
_plans: dict[Hashable, Plan | None] = {}
_PLAIN = (Tensor, torch.nn.Parameter)
_STRIDED = torch.strided


def run(planner: Callable[..., None], tensors: Sequence[Tensor | None], *options: Hashable) -> list[Tensor] | None:
    """The results of the plan that `planner(plan, operands, *options)` makes, or None if it cannot take these."""
    key: list[Hashable] = [planner, options, torch.get_num_threads()]
    addresses = []
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        elif type(tensor) in _PLAIN and tensor.is_cpu and tensor.layout is _STRIDED and not tensor.is_nested:
            key += tensor.dtype, tensor.shape, tensor.stride()
            addresses.append(tensor.data_ptr())
        else:
            return None
    if 0 in addresses or torch_private.in_dual_level():  # A tensor that is empty, or whose storage was freed.
        return None
    try:
        plan = _plans[tuple(key)]
    except KeyError:
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        plan = _plans[tuple(key)] = _planned(planner, tensors, options)
    if plan is None:
        return None
    results = [torch_private.empty_strided(*layout) for layout in plan.results]
    if plan.workspace_bytes > _MOST_KEPT_BYTES:
        memory = _mapped(plan.workspace_bytes)
        workspace = memory.data_ptr()
    else:
        if plan.workspace_bytes > _workspace.size:
            _workspace.grow(_MOST_KEPT_BYTES)  # Pages that no plan touches take no memory.
        workspace = _workspace.address
    plan.launch(plan.pack(workspace, *addresses, *map(Tensor.data_ptr, results)))
    return results


def _planned(planner: Callable[..., None], tensors: Sequence[Tensor | None], options: tuple[Any, ...]) -> Plan | None:
    target, present = processor(), [tensor for tensor in tensors if tensor is not None]
    if target is None:
        return None
    slots = iter(range(1, len(present) + 1))
    operands = [None if t is None else Operand(next(slots), t.dtype, tuple(t.shape), t.stride()) for t in tensors]
    plan = Plan(target, torch.get_num_threads(), len(present))
    try:
        require(all(tensor.numel() for tensor in present) and target.reads(present[0].dtype))
        planner(plan, operands, *options)
        plan.finish()
    except Unsupported:
        return None
    return plan

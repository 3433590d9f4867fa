"""Plans: for one kernel and one layout of its operands, the stages to run and the results to allocate.

A planner checks the operands and adds stages. It runs once for each layout, and each call looks its plan up by the
dtype, sizes and strides of every operand, so no address is used on the strength of an earlier call's checks.
"""

from __future__ import annotations

import array
import contextlib
import dataclasses
import functools
import itertools
import math
import struct
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tracer import torch_private
from tracer.backends.native import bridge, compiler, pages
from tracer.backends.native.compiler import Unsupported
from tracer.backends.native.language import ADDRESS, FLOAT, Expr, emit
from tracer.backends.native.memory import LINE, Array, Pointer
from tracer.backends.native.operand import Operand, dense_strides, require
from tracer.backends.native.processor import Processor, processor

MOST_PLANS = 1024
_WORK_PER_THREAD = 1 << 15  # Multiplications or elements. With less, waking a thread costs more than it saves.
_MOST_KEPT_BYTES = 32 << 20  # Of the workspace that a thread keeps between calls.
_WORKSPACE = 0  # Its slot. Those of the operands follow, and then those of the results.


@dataclasses.dataclass(frozen=True)
class Fixed:
    """A number that a stage is compiled for, where a plain int would reach it at run time."""

    value: int


class Plan:
    """The stages of one kernel call. A stage is a function in the vector language that every thread runs."""

    def __init__(self, target: Processor, most_threads: int, operands: int) -> None:
        self.processor, self.most_threads = target, most_threads
        self.results: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = []
        self.program = b""  # Empty if no kernel takes these operands.
        self.arguments: tuple[Any, ...] = ()  # The key of a plan holds the addresses of some.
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
        self._words += (code, bridge.STAGE_HEADER + len(words), waits and self._stages > 0, *words)
        self._work += work
        self._stages += 1

    def finish(self) -> None:
        threads = max(1, min(self.most_threads, self._work // _WORK_PER_THREAD))
        is_large = any(math.prod(shape) * dtype.itemsize >= pages.LARGE for shape, _, dtype in self.results)
        self.allocate = pages.empty_on_huge_pages if is_large else torch_private.empty_strided
        self.program = array.array("q", [threads, self._stages, *self._words]).tobytes()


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
        return bridge.word(bridge.ARGUMENTS, next(places))
    if cls is float:
        return bridge.word(bridge.ARGUMENTS, next(places), "double").cast("fptrunc", FLOAT)
    if cls is Operand:
        dtype, rank = parts
        slot, offset, *layout = (_decode((int,), places) for _ in range(2 + 2 * rank))
        start: Expr = emit(ADDRESS, f"getelementptr i8, {bridge.word(bridge.SLOTS, slot, ADDRESS)}, {offset}")
        return Array(Pointer(start, dtype), layout[:rank], layout[rank:])
    items = [_decode(part, places) for part in parts]
    return tuple(items) if cls is tuple else cls(*items)


@functools.cache
def _stage_address(target: Processor, stage: Callable[..., None], form: Hashable) -> int:
    def write() -> None:
        stage(*_decode(form, itertools.count()))

    return compiler.address_of(target, write, stage.__name__, repr((stage.__module__, form)), bridge.STAGE_PARAMETERS)


class _Workspace(threading.local):
    """Memory for temporaries. It is mapped apart from the heap, so that its growth leaves no holes there."""

    size = 0
    address = 0

    def grow(self, size: int) -> None:
        memory = pages.mapped(size)
        self.size = 0  # An interrupt between these lines must not leave a size without its memory.
        self.memory, self.address = memory, memory.data_ptr()
        self.size = size


_workspace = _Workspace()
_plans: dict[tuple[bytes, int], Plan] = {}


@functools.cache
def _bridge() -> bridge.Bridge | None:
    target = processor()
    return target and bridge.bridge(target)


def run(*arguments: Any) -> list[Tensor] | None:
    """For the arguments `planner, *rest`, the results of the plan that `planner(plan, *rest)` makes, or else None.

    The rest are tensors, numbers, strings and None, in nested tuples. The planner finds operands in place of tensors.
    """
    native = _bridge()
    if not native or torch_private.in_dual_level() or not (description := native.describe(arguments)):
        return None
    layout, addresses = description
    plan = _plans.get(key := (layout, torch.get_num_threads()))
    if plan is None:
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _planned(arguments)
    if not plan.program:
        return None
    results = list(itertools.starmap(plan.allocate, plan.results))
    if plan.workspace_bytes > _MOST_KEPT_BYTES:
        memory = pages.mapped(plan.workspace_bytes)
        return results if native.launch(plan.program, memory.data_ptr(), addresses, results) else None
    if plan.workspace_bytes > _workspace.size:
        _workspace.grow(_MOST_KEPT_BYTES)  # Pages that no plan touches take no memory.
    return results if native.launch(plan.program, _workspace.address, addresses, results) else None


def _with_operands(level: list[Any], tensors: list[Tensor]) -> list[Any]:
    """Moves each tensor to `tensors`. Slots are numbered level by level, as `describe` lists the addresses."""
    for place, item in enumerate(level):
        if type(item) in bridge.TENSOR_TYPES:
            level[place] = Operand(len(tensors) + 1, item.dtype, tuple(item.shape), item.stride())
            tensors.append(item)
    inner = [part for item in level if type(item) is tuple for part in item]
    parts = iter(inner and _with_operands(inner, tensors))
    return [tuple(itertools.islice(parts, len(item))) if type(item) is tuple else item for item in level]


def _planned(arguments: tuple[Any, ...]) -> Plan:
    target = processor()
    tensors: list[Tensor] = []
    assert target
    planner, *rest = _with_operands(list(arguments), tensors)
    plan = Plan(target, torch.get_num_threads(), len(tensors))
    plan.arguments = planner, *rest
    with contextlib.suppress(Unsupported):
        require(all(tensor.numel() and not tensor.is_neg() for tensor in tensors) and target.reads(tensors[0].dtype))
        planner(plan, *rest)
        plan.finish()
    return plan

"""Guards, and the ways in which they fail, in words."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch

from tracer import torch_private
from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.objects.sources import ARGS, KWARGS, Guard, Test
from tracer.pretty import format_name, format_tensor, pformat
from tracer.trace.ir import TensorInfo

THE_CALL = "the call"
_DEPTH, _ITEMS = 2, 6


class Difference(NamedTuple):
    """One thing that is not as it was."""

    place: str
    was: str
    now: str

    def __str__(self) -> str:
        if not self.was:
            return f"{self.place}: {self.now}"
        return f"{self.place}: was {self.was}, is {'another ' * (self.now == self.was)}{self.now}"


def show(thing: Any) -> str:
    if thing is ABSENT:
        return "absent"
    if thing is None or type(thing) is bool:
        return repr(thing)
    if issubclass(type(thing), torch.nn.Module):
        return type(thing).__name__
    if _runs_no_repr(thing):
        return pformat(thing, width=None, max_depth=_DEPTH, max_items=_ITEMS, max_string=60)
    return format_name(thing) if callable(thing) else type(thing).__name__


def _runs_no_repr(thing: Any, depth: int = _DEPTH) -> bool:
    """A miss is worded in the middle of the program, which must not notice."""
    base = kinds.container_base(type(thing))
    if base is None:
        return kinds.is_constant_nest(thing) or issubclass(type(thing), torch.Tensor)
    views = (base.keys(thing), base.values(thing)) if kinds.is_mapping(thing) else (base.__iter__(thing),)
    shown = [part for view in views for part in itertools.islice(view, _ITEMS if depth else 0)]
    return all(_runs_no_repr(part, depth - 1) for part in shown)


def describe_tensor(info: TensorInfo, cls: type) -> str:
    notes = [format_tensor(info.dtype, info.shown_shape)]
    if cls is not torch.Tensor:
        notes.append(cls.__name__)
    if info.device.type != "cpu":
        notes.append(f"on {info.device}")
    if info.requires_grad:
        notes.append("requiring grad")
    if not info.varies and not _is_contiguous(info):
        notes.append(f"with strides {info.stride}")
    return " ".join(notes)


def _is_contiguous(info: TensorInfo) -> bool:
    step = 1
    for size, stride in zip(reversed(info.shape), reversed(info.stride), strict=True):
        if stride != step:
            return False
        step *= max(size, 1)
    return True


def expectation(guard: Guard) -> str:
    _, test, expected = guard
    match test:
        case Test.IS_TENSOR:
            return describe_tensor(expected.info, expected.cls)
        case Test.HAS_TYPE:
            return f"any {expected.__name__}" if expected in (int, float, str, torch.Tensor) else expected.__name__
        case Test.IS_ALIAS:
            return f"the same object as {expected}"
        case Test.IS_NO_ALIAS:
            return f"another object than {expected}"
    return show(expected)


def difference(guard: Guard, found: Any) -> Difference:
    """What a failed guard found, beside what it expected."""
    source, test, expected = guard
    place, was = str(source), expectation(guard)
    if source.parent is ARGS and source.read is readers.length:
        return Difference(THE_CALL, f"{expected} positional", f"{found} positional")
    if test is Test.ALL_MATCH:
        return _difference_of_members(THE_CALL if source.parent is KWARGS else str(source.parent), expected, found)
    if source.read is readers.is_filled or source.read is readers.has_attributes:
        place = str(source.parent) + ".__dict__" * (source.read is readers.has_attributes)
        return Difference(place, *(("empty", "not empty")[filled] for filled in (expected, found)))
    if source.read is readers.instance_dict and test is Test.IS:
        return Difference(str(source.parent), "", "has another __dict__, or is another object")
    if test in (Test.IS_ALIAS, Test.IS_NO_ALIAS):
        return Difference(place, was, "another one" if test is Test.IS_ALIAS else "the same")
    if test is Test.IS_TENSOR and issubclass(type(found), torch.Tensor) and not found.is_nested:
        with torch_private.NoTorchFunction():
            info = TensorInfo.of(found, expected.info.varies) if found.layout is torch.strided else None
        return Difference(place, was, describe_tensor(info, type(found)) if info else show(found))
    is_object = test is Test.HAS_TYPE and not kinds.is_constant(found) and found is not ABSENT
    return Difference(place, was.removeprefix("any "), type(found).__name__ if is_object else show(found))


def _difference_of_members(place: str, was: tuple[Any, ...], now: tuple[Any, ...]) -> Difference:
    """Only the keys or members that differ."""
    before, after = ([show(member) for member in members[:1000]] for members in (was, now))
    changes = {
        "now has": [*(m for m in after if m not in before)],
        "no longer has": [*(m for m in before if m not in after)],
    }
    told = [
        f"{verb} {', '.join(members[:6])}{', ...' * (len(members) > 6)}" for verb, members in changes.items() if members
    ]
    return Difference(place, "", ", and ".join(told)) if told else Difference(place, show(was), show(now))

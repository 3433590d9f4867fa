"""Names for run-time sizes, such as `f32[batch,seq,384]`. They are for the reader: nothing runs on them."""

from __future__ import annotations

from collections import Counter

from tracer.trace.ir import TensorInfo, Value
from tracer.trace.names import Names

_BY_RANK = {1: ("length",), 2: ("batch", "seq"), 3: ("batch", "seq", "width")}
_IMAGE = ("batch", "channels", "height", "width")
_CACHE = ("batch", "heads", "past", "width")


class SizeNames:
    def __init__(self) -> None:
        self._names = Names()
        self._by_role: dict[tuple[str, int], str] = {}

    def name_input(self, info: TensorInfo, dims: list[int]) -> tuple[str | None, ...]:
        """Dimensions in the same role and of the same size share a name."""
        rank = len(info.shape)
        roles = _BY_RANK.get(rank) or ((_CACHE if dims[-1] == 2 else _IMAGE) + ("size",) * rank)
        names: list[str | None] = [None] * rank
        for dim in dims:
            key = roles[dim], info.shape[dim]
            if key not in self._by_role:
                self._by_role[key] = self._names.fresh(roles[dim])
            names[dim] = self._by_role[key]
        return tuple(names)

    def name_result(self, shape: tuple[int, ...], inputs: list[Value]) -> tuple[str | None, ...]:
        """Give each size the name of an equal one among the inputs, no more often than one of them has it."""
        offered: Counter[tuple[int, str]] = Counter()
        numbers: Counter[tuple[int, str]] = Counter()
        for value in inputs:
            if value.tensor and value.tensor.size_names:
                sizes = zip(value.tensor.shape, value.tensor.size_names, strict=True)
                offered |= Counter((size, name) for size, name in sizes if name)
            elif type(value.number) is int and value.hint in self._by_role.values():
                numbers[value.number, value.hint] += 1
        offered |= numbers
        names: list[str | None] = []
        for size in shape:
            match = next((key for key, left in offered.items() if left and key[0] == size), None)
            names.append(match[1] if match else None)
            if match:
                offered[match] -= 1
        return tuple(names)


def name_joined(joined: TensorInfo, dim: int, parts: list[Value]) -> tuple[str | None, ...]:
    """A name such as `past+1` for the one dimension of a concatenation that varies."""
    terms = [part.tensor.shown_shape[dim] for part in parts if part.tensor and len(part.tensor.shape) > dim]
    name = "+".join(map(str, terms)) if len(terms) == 2 and str in map(type, terms) else None
    return tuple(name if at == dim else None for at in range(len(joined.shape)))

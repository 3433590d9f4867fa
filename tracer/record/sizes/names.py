"""Names for run-time sizes, such as `f32[batch,seq,384]`. They are for the reader: nothing runs on them."""

from __future__ import annotations

from collections import Counter

from tracer.trace.ir import TensorInfo, Value
from tracer.trace.names import Names
from tracer.trace.sizes import Size

_BY_RANK = {1: ("length",), 2: ("batch", "seq"), 3: ("batch", "seq", "width")}
_IMAGE = ("batch", "channels", "height", "width")
_CACHE = ("batch", "heads", "past", "width")


class SizeNames:
    """Names the sizes of inputs after the roles that their dimensions usually have."""

    def __init__(self) -> None:
        self._names = Names()
        self._by_role: dict[tuple[str, int], str] = {}
        self._formulas: dict[Value, str] = {}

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

    def of(self, size: Size) -> str | None:
        """What to show for a size; None for the number itself."""
        if isinstance(size, int):
            return None
        if size is None or (size.hint == "size" and size not in self._formulas):
            return "?"
        return self._formulas.get(size, size.hint)

    def note_formula(self, size: Value, sign: str, first: Size, second: Size) -> None:
        """Lets a sum or product of two named sizes show as one, such as `past+1`."""
        terms = [self.of(term) or str(term) for term in (first, second)]
        if "?" not in terms and first not in self._formulas and second not in self._formulas:
            self._formulas[size] = sign.join(terms)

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

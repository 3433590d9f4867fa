"""The range of one tensor, and how far it is from another."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch


class Range(NamedTuple):
    """The least and the greatest finite element, which are NaN if there is none, and how many are not finite."""

    least: float = math.nan
    greatest: float = math.nan
    nans: int = 0
    infinities: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Range:
        elements = _elements(tensor)
        if not elements.numel():
            return cls()
        least, greatest = map(float, torch.aminmax(elements))
        if math.isfinite(least) and math.isfinite(greatest):
            return cls(least, greatest)
        finite, nans = elements[elements.isfinite()], int(elements.isnan().sum())
        return cls.of(finite)._replace(nans=nans, infinities=elements.numel() - finite.numel() - nans)

    @classmethod
    def over(cls, ranges: list[Range]) -> Range:
        ends = [end for found in ranges for end in (found.least, found.greatest) if not math.isnan(end)] or [math.nan]
        return cls(min(ends), max(ends), sum(found.nans for found in ranges), sum(found.infinities for found in ranges))

    @property
    def magnitude(self) -> float:
        return max(abs(self.least), abs(self.greatest))

    @property
    def non_finite(self) -> str:
        counts = {"NaN": self.nans, "inf": self.infinities}
        return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)


def relative_error(expected: torch.Tensor, found: torch.Tensor) -> float:
    """The largest difference, as a share of the largest finite magnitude in `expected`.

    It is infinite if the shapes differ, or if a NaN or an infinity stands where the other tensor has none.
    """
    if expected.shape != found.shape:
        return math.inf
    if expected.is_meta or found.is_meta:
        return 0.0
    expected, found = (
        _elements(tensor.to_dense() if tensor.is_sparse else tensor).cpu() for tensor in (expected, found)
    )
    if expected.shape != found.shape:
        return math.inf
    if expected.dtype == found.dtype and torch.equal(expected, found):
        return 0.0
    if expected.dtype != found.dtype and expected.is_floating_point() and found.is_floating_point():
        # A mask is filled with the least number of its dtype.
        masked = (expected < torch.finfo(expected.dtype).min / 2) & (found < torch.finfo(found.dtype).min / 2)
        expected, found = expected.masked_fill(masked, 0), found.masked_fill(masked, 0)
    expected, found = expected.double(), found.double()
    gaps = (expected - found).abs()
    gap, scale = float(gaps.max()) if gaps.numel() else 0.0, Range.of(expected).magnitude
    if not math.isfinite(gap):
        gap = float(gaps.masked_fill((expected == found) | (expected.isnan() & found.isnan()), 0).max())
    if gap == 0:
        return 0.0
    return gap / scale if math.isfinite(gap) and scale > 0 else math.inf


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers in any kind of tensor, in a form that reductions take."""
    if tensor.is_meta:
        return torch.empty(0)
    if tensor.is_sparse:
        tensor = tensor.coalesce()
    if tensor.is_nested or tensor.layout is not torch.strided:
        tensor = tensor.to_dense() if tensor.is_mkldnn else tensor.values()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.dtype in _REDUCIBLE else tensor.double()


_REDUCIBLE = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool)

"""The processor that kernels are built for."""

from __future__ import annotations

import functools
import os
import platform
from typing import NamedTuple

import torch

# What TRACER_CPU may name, with the features that code for it uses.
_MODELS = {"avx2": ("haswell", ("avx", "avx2", "fma", "f16c")), "generic": ("x86-64", ())}


class Processor(NamedTuple):
    """An LLVM processor name and the instruction sets that code may use."""

    name: str
    features: frozenset[str]

    @property
    def has_masks(self) -> bool:
        return {"avx512f", "avx512bw", "avx512vl"} <= self.features

    @property
    def lanes(self) -> int:
        """How many float32 numbers a vector register holds."""
        return 16 if self.has_masks else 8 if "avx2" in self.features else 4

    @property
    def registers(self) -> int:
        return 32 if self.has_masks else 16

    def multiplies_pairs(self, dtype: torch.dtype) -> bool:
        """Whether one instruction multiplies two numbers of `dtype` in each lane and adds both products."""
        return dtype is torch.bfloat16 and "avx512bf16" in self.features

    def has_matrix_unit(self, dtype: torch.dtype) -> bool:
        return {torch.bfloat16: "amx-bf16", torch.float16: "amx-fp16"}.get(dtype) in self.features

    def reads(self, dtype: torch.dtype) -> bool:
        return dtype in (torch.float32, torch.bfloat16) or (dtype is torch.float16 and "f16c" in self.features)


@functools.cache
def processor() -> Processor | None:
    """This machine's processor, or the lesser one that TRACER_CPU names. None where torch's kernels are to run."""
    wanted = os.environ.get("TRACER_CPU") or "native"
    if wanted not in ("native", "none", *_MODELS):
        raise ValueError(f"TRACER_CPU is {wanted!r}. Set it to 'native', 'avx2', 'generic' or 'none', or unset it.")
    if wanted == "none" or (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return None
    try:
        import llvmlite.binding as llvm
    except ImportError:
        return None
    present = frozenset(name for name, is_present in llvm.get_host_cpu_features().items() if is_present)
    name, needed = _MODELS.get(wanted, _MODELS["avx2"])
    if not present.issuperset(needed):
        return None
    return Processor(llvm.get_host_cpu_name(), present) if wanted == "native" else Processor(name, frozenset(needed))

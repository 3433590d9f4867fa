"""The processor that kernels are built for."""

from __future__ import annotations

import functools
import importlib.util
import os
import platform
from typing import NamedTuple

import torch

from tracer.backends.native import store

# LLVM's name for each level of processor, and the flags of /proc/cpuinfo that it needs.
_AVX2 = ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "abm")
_LEVELS = {
    "native": ("x86-64-v4", (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")),
    "avx2": ("x86-64-v3", _AVX2),
    "generic": ("x86-64", ()),
}
_EXTENSIONS = {"avx512_bf16": "avx512bf16", "amx_bf16": "amx-bf16", "amx_fp16": "amx-fp16"}  # With LLVM's names.


class Processor(NamedTuple):
    """An LLVM processor name and the extensions that it has beyond that."""

    name: str
    features: frozenset[str]

    @property
    def has_masks(self) -> bool:
        return self.name == "x86-64-v4"

    @property
    def lanes(self) -> int:
        """How many float32 numbers a vector register holds."""
        return 16 if self.has_masks else 8 if self.name == "x86-64-v3" else 4

    @property
    def registers(self) -> int:
        return 32 if self.has_masks else 16

    def multiplies_pairs(self, dtype: torch.dtype) -> bool:
        """Whether one instruction multiplies two numbers of `dtype` in each lane and adds both products."""
        return dtype is torch.bfloat16 and "avx512bf16" in self.features

    def has_matrix_unit(self, dtype: torch.dtype) -> bool:
        return {torch.bfloat16: "amx-bf16", torch.float16: "amx-fp16"}.get(dtype) in self.features

    def reads(self, dtype: torch.dtype) -> bool:
        return dtype in (torch.float32, torch.bfloat16) or (dtype is torch.float16 and self.name != "x86-64")


@functools.cache
def processor() -> Processor | None:
    """This machine's processor, or the lesser one that TRACER_CPU names. None where torch's kernels are to run."""
    wanted = os.environ.get("TRACER_CPU") or "native"
    if wanted not in ("none", *_LEVELS):
        raise ValueError(f"TRACER_CPU is {wanted!r}. Set it to 'native', 'avx2', 'generic' or 'none', or unset it.")
    if wanted == "none" or (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return None
    flags = _flags()
    if not importlib.util.find_spec("llvmlite"):
        return None
    if wanted == "native" and not flags.issuperset(_LEVELS["native"][1]):
        wanted = "avx2"
    name, needed = _LEVELS[wanted]
    extensions = frozenset(_EXTENSIONS[flag] for flag in flags & _EXTENSIONS.keys() if wanted == "native")
    return Processor(name, extensions) if flags.issuperset(needed) else None


def _flags() -> set[str]:
    with store.ignoring_system_errors(), open("/proc/cpuinfo") as lines:
        return set(next((line for line in lines if line.startswith("flags")), "").split())
    return set()

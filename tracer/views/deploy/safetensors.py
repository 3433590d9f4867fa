"""Writing tensors in the safetensors format. `standalone.read_weights` reads them back, with torch alone."""

from __future__ import annotations

import ctypes
import json
from pathlib import Path

import torch

from tracer.views.deploy.standalone import safetensors_name

_DTYPES = "F64 F32 F16 BF16 F8_E4M3 F8_E5M2 C64 I64 I32 I16 I8 U64 U32 U16 U8 BOOL".split()


def can_store(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and safetensors_name(tensor.dtype) in _DTYPES and not tensor.is_nested and not tensor.is_meta


def write_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # So that each lies aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": safetensors_name(tensor.dtype),
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            tensor = tensors[name].detach().cpu().resolve_conj().resolve_neg().contiguous()
            if tensor.nbytes:
                file.write((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))

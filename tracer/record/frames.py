"""What a running frame holds, and whose code it is."""

from __future__ import annotations

import types
from typing import Any

from tracer import torch_private
from tracer.record import kinds
from tracer.record.bytecode import Chain
from tracer.record.kinds import ABSENT

_HEAD_OF_LIBRARY = (torch_private.TORCH_FOLDER, types.__file__.removesuffix("types.py"), "<frozen ")


def is_library_file(file: str) -> bool:
    """Whether it belongs to torch or to the standard library."""
    return file.startswith(_HEAD_OF_LIBRARY) and ("-packages" not in file or file.startswith(_HEAD_OF_LIBRARY[0]))


def is_library(frame: types.FrameType) -> bool:
    return is_library_file(frame.f_code.co_filename) or "-packages" in frame.f_code.co_filename


def evaluate(frame: types.FrameType, chain: Chain | None) -> Any:
    """The value of a chain, if it can be had without running any code; else ABSENT."""
    if chain is None or chain.kind == "constant":
        return chain.root if chain else ABSENT
    found = (frame.f_globals if chain.kind == "global" else frame.f_locals).get(chain.root, ABSENT)
    for name in chain.attributes:
        kind = kinds.kind_of(type(found))
        attributes = kind.attributes(found) if kind and kind.attributes else {}
        found = attributes[name] if name in attributes else attributes.get("_modules", {}).get(name, ABSENT)
    return found

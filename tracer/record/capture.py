"""All that one recording hands on."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tracer.objects.sources import Guard, Source
from tracer.record.refusal import Refusal
from tracer.record.stacks import Stacks
from tracer.record.surroundings import Surroundings
from tracer.record.torch.settings import Settings
from tracer.trace import Trace
from tracer.trace.ir import Value


@dataclasses.dataclass(frozen=True)
class Capture:
    """What one call did, and what it relied on. With a `refusal`, the guards are the first and last until then."""

    trace: Trace | None  # None after a refusal, unless the call raised: then the trace shows how far it got.
    refusal: Refusal | None
    guards: tuple[Guard, ...]
    inputs: tuple[Source, ...]  # Where each input of the trace comes from.
    distinct: tuple[Source, ...]  # Objects that must differ from each other, and from those whose ids follow.
    state_ids: frozenset[int]
    examples: dict[Source, Any]  # The tensor at each source that has a guard on its metadata.
    operands: tuple[Any, ...]  # The inputs of the trace, as this call had them.
    results: dict[Value, torch.Tensor]  # The tensors that it made, and that are still alive.
    weakly_held: tuple[weakref.ref[Any], ...]  # Modules among the arguments, whose attributes the guards hold.
    cache_uses: tuple[Callable[[], Any], ...]  # A replay repeats them, to keep each cache's counts and order.
    surroundings: Surroundings
    stacks: Stacks
    settings: Settings
    read_ids: frozenset[int]  # The ids of the objects and constants that it read.
    free_ids: frozenset[int]  # Those of the numbers and texts among them that the trace takes as inputs.
    is_exact: bool  # Code outside the trace sees each call, so no backend may change one.
    work: int  # A count of the elements that it was given and that it computed.

"""One eager run, turned into a frozen `Capture`: its trace, and the guards on all that it read."""

from tracer.record.capture import Capture
from tracer.record.frames import (
    callee_key,
    comes_from_outside,
    frames_between,
    interrupts,
    is_library,
    is_own,
    is_standard,
)
from tracer.record.history import History
from tracer.record.python.assembler import UnknownCode
from tracer.record.python.instrument import Instrumenter
from tracer.record.python.libraries import warn_past_tracer
from tracer.record.recording import Callee, Forward, Recording
from tracer.record.refusal import Refusal
from tracer.record.tape import Origin
from tracer.record.torch.settings import contexts_between, default_device, interception, read_settings

__all__ = [
    "Callee",
    "Capture",
    "Forward",
    "History",
    "Instrumenter",
    "Origin",
    "Recording",
    "Refusal",
    "UnknownCode",
    "callee_key",
    "comes_from_outside",
    "contexts_between",
    "default_device",
    "frames_between",
    "interception",
    "interrupts",
    "read_settings",
    "is_library",
    "is_own",
    "is_standard",
    "warn_past_tracer",
]

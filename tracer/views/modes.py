"""The modes that a trace was recorded in, for running it away from its guards."""

from __future__ import annotations

import torch

from tracer.trace import Trace
from tracer.trace.ir import Context


def modes_of(trace: Trace) -> list[Context]:
    settings = trace.settings
    modes = [Context(torch.inference_mode)] if settings.get("inference") else []
    if "grad" in settings:
        modes.append(Context(torch.enable_grad if settings["grad"] else torch.no_grad))
    return modes + [Context(torch.autocast, cast) for cast in settings.get("autocast", ())]

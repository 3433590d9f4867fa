"""A tracing JIT front end for PyTorch: warm at once, readable, never stale."""

from tracer import pytree
from tracer.frontend.api import explain, jit, last_trace, reset, stats, traces
from tracer.frontend.cache import NotReplayableError
from tracer.frontend.key import cache_key
from tracer.pretty import pformat
from tracer.trace import Trace

__all__ = [
    "NotReplayableError",
    "Trace",
    "cache_key",
    "explain",
    "jit",
    "last_trace",
    "pformat",
    "pytree",
    "reset",
    "stats",
    "traces",
]

"""The recorded form of a call, its passes and its views."""

from tracer.trace.trace import Trace

__all__ = ["Trace"]

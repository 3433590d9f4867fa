"""The recorded form of a call: its steps, facts about their operators, its source and its FX graph."""

from tracer.trace.trace import Trace

__all__ = ["Trace"]

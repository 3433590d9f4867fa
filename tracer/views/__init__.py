"""Ways to read a trace, to find faults with it, and to take it out of the process."""

from tracer.views.trace import Trace

__all__ = ["Trace"]

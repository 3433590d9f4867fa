"""What must hold before a trace may run, as generated code and in words."""

from tracer.frontend.guards.guards import Guards

__all__ = ["Guards"]

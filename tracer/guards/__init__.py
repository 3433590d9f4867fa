"""What must hold before a trace may run. A guard is data, from which its code and its message both come."""

from tracer.guards.guards import Guards
from tracer.guards.wording import Difference

__all__ = ["Difference", "Guards"]

"""One eager run, turned into a trace and a snapshot of the state that it could read."""

from tracer.record.recording import Recording, is_recording, record

__all__ = ["Recording", "is_recording", "record"]

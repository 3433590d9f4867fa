"""Why a call cannot be replayed."""

from __future__ import annotations

from tracer.trace.ir import Site

MOVE_IT_OUT = "Move it out of the jitted function, or jit the parts around it."


class Refusal(Exception):
    """Raised inside the recorder, and kept as the reason for running a call eagerly."""

    def __init__(self, cause: str, remedy: str = MOVE_IT_OUT, site: Site | None = None) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.site = cause, remedy, site

    @property
    def located(self) -> str:
        return f"{self.cause} ({self.site})" if self.site and self.site.file else self.cause

    def __str__(self) -> str:
        return f"{self.located}. {self.remedy}"


class RehearsalStopped(BaseException):
    """Ends a rehearsal before it does what cannot be taken back. Users' `except Exception` lets it pass."""

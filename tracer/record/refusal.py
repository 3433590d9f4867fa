"""Why a call cannot be replayed whole."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from tracer.trace.ir import Site

LOST = "whose effect or result a replay would lose"
MOVE_IT_OUT = "Move it out of the jitted function."


class Refusal(NamedTuple):
    """The first thing that a call did which a replay could not do."""

    cause: str
    remedy: str = MOVE_IT_OUT
    site: Site = Site()
    callees: tuple[Hashable, ...] = ()  # The calls that were under way, outermost first.
    is_set_up: bool = False  # Libraries do this on a first call only, as with an import.

    def __str__(self) -> str:
        place = f" ({self.site})" if self.site.file else ""
        return f"{self.cause}{place}. {self.remedy}"


class Unsupported(Exception):
    """Raised inside the recorder, before the operation in question has run."""

    def __init__(self, cause: str, remedy: str = MOVE_IT_OUT, *, is_set_up: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.is_set_up = cause, remedy, is_set_up


class TrialStopped(BaseException):
    """Ends a run that tracer started for itself, before its first effect. Users' `except Exception` lets it pass."""

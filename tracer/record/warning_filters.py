"""`warnings.warn`, which a replay can leave out while it is known to stay silent."""

from __future__ import annotations

import dataclasses
import types
import warnings
from typing import Any

from tracer.trace.undo import UndoLog

SHOW_WARNING = vars(warnings)["_showwarnmsg"].__code__


@dataclasses.dataclass
class Filters:
    """What decides whether a warning that was silent is shown."""

    rules: list[Any]
    output: Any  # `catch_warnings(record=True)` swaps it.


def warning_filters() -> Filters:
    return Filters(list(warnings.filters), vars(warnings)["_showwarnmsg_impl"])


def save_what_was_shown(log: UndoLog, frame: types.FrameType | None) -> None:
    """A warning is marked as shown before a rehearsal can stop it, in the globals of whichever frame it blames."""
    _save(log, vars(warnings)["onceregistry"])
    while frame:
        _save(log, frame.f_globals.setdefault("__warningregistry__", {}))
        frame = frame.f_back


def _save(log: UndoLog, marks: dict[Any, Any]) -> None:
    log += (marks.update, marks.copy()), (marks.clear,)

"""`np.random`, whose draws raise no profile event. Naming it is harmless; a draw shows in its state afterwards."""

from __future__ import annotations

import sys
import types
from typing import Any


def _global_source() -> Any:
    module = sys.modules.get("numpy.random")
    return module and module.rand.__self__


def is_draw(function: Any) -> bool:
    """Whether `function` is one such as `np.random.rand`. Seeding can leave the state as it was, so it is not."""
    if type(function) not in (types.MethodType, types.BuiltinFunctionType) or function.__self__ is None:
        return False
    return function.__self__ is _global_source() and function.__name__ not in ("seed", "get_state", "set_state")


class SavedState:
    def __init__(self) -> None:
        self._state = _global_source().get_state(legacy=False)

    def restore(self) -> None:
        _global_source().set_state(self._state)

    def has_changed(self) -> bool:
        return _flat(_global_source().get_state(legacy=False)) != _flat(self._state)


def _flat(state: Any) -> Any:
    if type(state) is dict:
        return [_flat(part) for part in state.values()]
    return state.tolist() if hasattr(state, "tolist") else state

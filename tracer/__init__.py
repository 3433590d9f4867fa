"""A tracing JIT front end for PyTorch: warm at once, readable, never stale."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracer import pytree
    from tracer.frontend.api import eager, explain, jit, last_trace, reset, stats, traces
    from tracer.frontend.deploy import export, save
    from tracer.frontend.key import cache_key
    from tracer.frontend.root import NotReplayableError
    from tracer.pretty import pformat
    from tracer.views import Trace
else:

    def __getattr__(name: str) -> Any:
        """Each part loads on first use, so that users of `pytree` alone do not wait for the jit."""
        if name not in __all__:
            raise AttributeError(f"module 'tracer' has no attribute {name!r}")
        module = importlib.import_module(f"tracer.{_HOMES.get(name, 'frontend.api')}")
        found = globals()[name] = module if name == "pytree" else getattr(module, name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_HOMES = {
    "NotReplayableError": "frontend.root",
    "Trace": "views",
    "cache_key": "frontend.key",
    "export": "frontend.deploy",
    "pformat": "pretty",
    "pytree": "pytree",
    "save": "frontend.deploy",
}
__all__ = [
    "NotReplayableError",
    "Trace",
    "cache_key",
    "eager",
    "explain",
    "export",
    "jit",
    "last_trace",
    "pformat",
    "pytree",
    "reset",
    "save",
    "stats",
    "traces",
]

"""Calling C code as from the program's own line, which is where its warnings must point."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from tracer.record.frames import FORWARDING, calling_frame

_REGISTRY = "__warningregistry__"  # Python makes one in the globals of the line that it blames, shown or not.
_FORWARD = (lambda function, /, *args, **kwargs: function(*args, **kwargs)).__code__


@functools.lru_cache(maxsize=1024)
def _code_at(file: str, line: int) -> types.CodeType:
    return _FORWARD.replace(co_filename=file, co_firstlineno=line, co_name=FORWARDING)


def call_from_its_line(
    function: Any, args: Any, kwargs: Any, categories: Any = Warning
) -> tuple[Any, Callable[..., Any] | None]:
    """The result; and if the call warned, a function that makes any call from the same line.

    A line that has shown a warning of one of the `categories` is taken to have warned again.
    """
    frame = calling_frame()
    namespace, line = frame.f_globals, frame.f_lineno or 0
    code, shown = _code_at(frame.f_code.co_filename, line), namespace.get(_REGISTRY, {})
    # Globals without a registry tell whether it warns. A line that has warned needs the real ones, to stay quiet.
    has_warned = any(type(key) is tuple and key[-1] == line and issubclass(key[1], categories) for key in shown)
    bare = {"__name__": namespace.get("__name__", "<string>"), "__builtins__": frame.f_builtins}
    probe = namespace if has_warned else bare
    try:
        result = types.FunctionType(code, probe)(function, *args, **kwargs)
    except BaseException as error:
        if (outer := error.__traceback__) and outer.tb_next:
            outer.tb_next = outer.tb_next.tb_next  # The line is in the traceback already.
        raise
    if _REGISTRY not in probe:
        return result, None
    if shown.get("version") == probe[_REGISTRY].get("version"):
        shown.update(probe[_REGISTRY])
    else:
        namespace[_REGISTRY] = probe[_REGISTRY]
    return result, types.FunctionType(code, namespace, "from_its_line")

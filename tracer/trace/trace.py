"""The `Trace` that the recorder makes, passes rewrite and hits run. `tracer.Trace` adds the views to it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tracer.trace.graph import Graph
from tracer.trace.source import Source, write


class Trace(Graph):
    """A graph with its Python source, which `str()` gives and a hit runs."""

    def __str__(self) -> str:
        return self.source.text

    @functools.cached_property
    def source(self) -> Source:
        return write(self)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """The source, compiled. It takes the `inputs` by position and checks none of the `guards`."""
        return self.source.compile()

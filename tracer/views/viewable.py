"""What all the things that can be looked at have in common."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracer.views.listing import Listing


class Viewable:
    """Shows its `listing()` as text, in colour and as HTML."""

    def listing(self) -> Listing:
        raise NotImplementedError

    def __str__(self) -> str:
        return "\n".join(row.text for row in self.listing().rows)

    def __repr__(self) -> str:
        return str(self)

    def show(self, file: IO[str] | None = None) -> None:
        """Print it: in colour on a terminal, and plain in a pipe or under NO_COLOR."""
        from tracer.views import terminal

        terminal.console(file).print(self, soft_wrap=True)

    def to_html(self) -> str:
        """A whole page, which needs no scripts and no network."""
        from tracer.views import markup

        return markup.page(self.listing())

    def _repr_html_(self) -> str:
        from tracer.views import markup

        return markup.fragment(self.listing())

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from tracer.views import terminal

        return terminal.segments(self.listing())

"""What all views have in common: each comes down to a `Listing`, shown as text, in colour or as HTML."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import IO, Any

from tracer.views.rows import Language, Plot, Row, printable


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

        listing = self.listing()
        return markup.page(listing.title, markup.fragment(listing.rows, listing.language, listing.plot))

    def _repr_html_(self) -> str:
        from tracer.views import markup

        listing = self.listing()
        return markup.fragment(listing.rows, listing.language, listing.plot)

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from tracer.views import terminal

        listing = self.listing()
        return terminal.segments(listing.rows, listing.language)


@dataclasses.dataclass(frozen=True, repr=False)
class Listing(Viewable):
    """Text to read. `str()` gives it plain, `show()` in colour, and a notebook shows it as HTML."""

    title: str
    language: Language
    rows: list[Row]
    plot: Plot | None = None

    @classmethod
    def of_text(cls, title: str, language: Language, lines: list[str], plot: Plot | None = None) -> Listing:
        return cls(title, language, [Row(printable(line)) for line in lines], plot)

    def listing(self) -> Listing:
        return self

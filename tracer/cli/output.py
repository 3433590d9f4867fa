"""Errors and progress. Both go to stderr, so that stdout holds only the answer."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from tracer.views import terminal
from tracer.views.rows import printable

_LONGEST_GIST = 300


class CommandError(Exception):
    """Something that the user can put right. It is reported in one line."""


@contextlib.contextmanager
def reporting(kind: type[Exception]) -> Iterator[None]:
    """For exceptions whose messages are written for the user."""
    try:
        yield
    except kind as error:
        raise CommandError(str(error)) from error


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without the warnings and logs in which exporters speak of their own internals."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def gist(error: BaseException) -> str:
    """The first sentence of a library's error."""
    sentence = re.split(r"(?<=\.) (?=[A-Z])|\n", str(error).strip())[0]
    return sentence[:_LONGEST_GIST].rstrip(". ") or type(error).__name__


def say(message: str) -> None:
    terminal.console(sys.stderr).print(printable(message), style="dim", soft_wrap=True)


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with the share that is done. A terminal gets a bar, and a log one line."""
    console = terminal.console(sys.stderr)
    if not console.is_interactive:
        say(f"{doing} ...")
        yield lambda share: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    # A thread that refreshed it would disturb the timings.
    with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task(printable(doing), total=100)

        def advance(share: float) -> None:
            if int(100 * share) > bar.tasks[0].completed:
                bar.update(task, completed=int(100 * share), refresh=True)

        bar.refresh()
        yield advance

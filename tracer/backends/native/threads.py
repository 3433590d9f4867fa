"""How the threads that run a stage share its work. Each takes a fixed part, so none waits for another."""

from __future__ import annotations

from collections.abc import Iterator

from tracer.backends.native.language import INT, Expr, loop


def thread() -> Expr:
    return Expr(INT, "%thread")


def threads() -> Expr:
    return Expr(INT, "%threads")


def share(tasks: Expr) -> tuple[Expr, Expr]:
    """The start and the end of this thread's part of the tasks."""
    return tasks * thread() // threads(), tasks * (thread() + 1) // threads()


def shared_loop(*sizes: Expr) -> Iterator[list[Expr]]:
    """Loop over this thread's part of a grid of indices."""
    total = sizes[0]
    for size in sizes[1:]:
        total = total * size
    for task in loop(*share(total)):
        indices = []
        for size in sizes[:0:-1]:
            indices.append(task % size)
            task = task // size
        yield [task, *indices[::-1]]

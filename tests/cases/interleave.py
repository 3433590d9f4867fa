"""Runs an action between the lines of a call, where another thread or a signal could land, with no clock."""

import contextlib
import itertools
import os
import sys
import threading

GENERATED = "<tracer "  # How the files of generated code are named.
TESTS = os.path.dirname(os.path.dirname(__file__))


def is_program(filename):
    """Whether the file holds a test's own code, or what is replayed in its place."""
    return filename.startswith((GENERATED, TESTS, "<program>")) and filename != __file__


@contextlib.contextmanager
def between_lines(action, within=is_program):
    """Call `action()` before each line of the frames that the block enters, in the files that `within` accepts."""

    def on_line(frame, event, _):
        if event == "line":
            action()
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, event, _: on_line if within(frame.f_code.co_filename) else None)
    try:
        yield
    finally:
        sys.settrace(previous)


class AtStep:
    """An action that happens on one step only, counted from 0. `happened` is false if the call was shorter."""

    def __init__(self, step, action):
        self.step, self.action, self.steps, self.happened = step, action, itertools.count(), False

    def __call__(self):
        if next(self.steps) == self.step:
            self.happened = True
            self.action()


def on_another_thread(action):
    """An action that runs `action` on a new thread and waits for it."""

    def run():
        thread = threading.Thread(target=action)
        thread.start()
        thread.join()

    return run


def when_free(lock, action):
    """An action that runs `action` under `lock` on another thread, unless the lock is held."""

    def run():
        if lock.acquire(blocking=False):
            try:
                action()
            finally:
                lock.release()

    return on_another_thread(run)


def interleaved(action, fn, *args):
    """The result of `fn(*args)`, with `action()` between its lines."""
    with between_lines(action):
        return fn(*args)

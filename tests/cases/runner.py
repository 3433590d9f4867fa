"""Runs a case eagerly and under a JIT, and compares all that the two runs observe.

A case is a generator function in `themes/` whose only parameter is `jit`. Each run has a process to itself, so a
crash, a hang or leftover state stays with the case that caused it.
"""

import contextlib
import importlib
import inspect
import io
import logging
import multiprocessing
import pkgutil
import random
import resource
import traceback
import warnings
import zlib
from typing import NamedTuple

import numpy as np
import torch

import tracer
from tests.cases import kit, themes
from tests.snapshot import difference, snapshot

MEMORY_LIMIT = 4 << 30  # Bytes. A JIT that expands shared containers into a tree would otherwise fill the machine.
TIME_LIMIT = 120  # Seconds for one run of one case.


class Run(NamedTuple):
    """What one run of a case observed."""

    steps: list  # Of (title, snapshot).
    error: str | None = None
    why_no_hits: str | None = None


def eager(target):
    return target


class Stale:
    """A broken JIT that returns its first result forever: the cases should catch it."""

    def __init__(self, target):
        self.target, self.results = target, []

    def __call__(self, /, *args, **kwargs):
        if not self.results:
            self.results.append(self.target(*args, **kwargs))
        return self.results[0]

    def __getattr__(self, name):
        return getattr(self.target, name)


def _discover():
    for theme in pkgutil.iter_modules(themes.__path__):
        module = importlib.import_module(f"{themes.__name__}.{theme.name}")
        for name, item in vars(module).items():
            if inspect.isgeneratorfunction(item) and list(inspect.signature(item).parameters) == ["jit"]:
                yield f"{theme.name}.{name}", item


CASES = dict(_discover())


def _random_streams():
    return {
        "torch": zlib.crc32(torch.get_rng_state().numpy()),
        "random": hash(random.getstate()[1]),
        "numpy": np.random.random(),
    }


def _prepare_process(same_data):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    kit.SAME_DATA = same_data


def _observe(case, jit):
    steps, wrappers, stdout = [], [], io.StringIO()

    def wrap(target):
        wrappers.append(jit(target))
        return wrappers[-1]

    def count_served():
        return sum(getattr(tracer.stats(fast), count) for fast in wrappers for count in case.served_as)

    must_replay = hasattr(case, "served_as") and jit not in (eager, Stale)
    if must_replay:
        kit.PHASES.count_served = count_served
    try:
        with contextlib.redirect_stdout(stdout):
            for index, value in enumerate(case(wrap)):
                steps.append((f"yield {index}", snapshot(value)))
                steps.append((f"stdout at yield {index}", snapshot(stdout.getvalue())))
                stdout.seek(0)
                stdout.truncate()
        steps.append(("stdout at the end", snapshot(stdout.getvalue())))
        steps.append(("random streams at the end", snapshot(_random_streams())))
        if must_replay and (kit.PHASES.unserved or not count_served()):
            finding = f"phases {kit.PHASES.unserved} ended in a miss" if count_served() else "no call was replayed"
            return Run(steps, why_no_hits="\n".join([finding, *(str(tracer.explain(fast)) for fast in wrappers)]))
        return Run(steps)
    except Exception:  # noqa: BLE001
        return Run(steps, error=f"after {len(steps) // 2} yields:\n{traceback.format_exc(limit=-12)}")


def _child(sender, case, jit, same_data):
    _prepare_process(same_data)
    sender.send(_observe(case, jit))


def _isolated(*args):
    # A fork server pays for the imports once, and its children inherit nothing from earlier tests.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "pytest"])
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(sender, *args))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(TIME_LIMIT) else Run([], f"no result within {TIME_LIMIT} s")
    except EOFError:
        child.join()
        return Run([], f"the process died with exit code {child.exitcode}")
    finally:
        child.kill()
        child.join()
        receiver.close()


def first_failure(case, jit, same_data=False):
    """The first way in which `jit` fails `case`, or None."""
    expected = _isolated(case, eager, same_data)
    assert expected.error is None, f"the case itself is broken: it fails eagerly {expected.error}"
    actual = _isolated(case, jit, same_data)
    for (title, want), (other_title, got) in zip(expected.steps, actual.steps, strict=False):
        if title != other_title:
            return f"wrong: expected {title}, got {other_title}"
        if found := difference(want, got):
            return f"wrong: {title}, {found}"
    if actual.error:
        return f"raised {actual.error}"
    if actual.why_no_hits is not None:
        return f"not replayed: {actual.why_no_hits}"
    return None

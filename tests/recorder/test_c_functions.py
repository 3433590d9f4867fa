"""Each C function that a recording follows agrees with eager as its arguments change, and no other leads to a hit."""

import builtins
import contextlib
import functools
import io
import operator
import os
import random
import re
import threading
import time
import types

import pytest
import torch

import tracer
from tests.recorder.samples import MUTABLE, arguments, described, drained, listed_functions, name_of, samples_for
from tests.replay import WARM_CALLS
from tracer.record.python.handlers import BY_FUNCTION

pytestmark = pytest.mark.filterwarnings("ignore")
ROUTES = {
    "directly": lambda function, args: function(*args),
    "map": lambda function, args: next(map(function, *zip(args)) if args else map(operator.call, [function])),
    "partial": lambda function, args: functools.partial(function, *args[:1])(*args[1:]),
}
# Their results are addresses or memory that was never written, as where torch compares an `iinfo` with anything else.
UNREPEATABLE = re.compile(r"id|.*Tensor|Tensor\.__hash__|[fi]info\.__(eq|ne)__")


def refilled(old, new):
    """`old` with the contents of `new`, where it can be edited, so that a guard on its identity is not enough."""
    if old is new or type(old) is not type(new) or not isinstance(old, MUTABLE):
        return new
    target, source = (vars(old), vars(new)) if hasattr(new, "a") else (old, new)
    target.clear()
    (target.update if isinstance(target, dict | set) else target.extend)(source)
    return old


def observe(function, makers, route, jit):
    """What the calls give and leave behind, as each argument changes in turn: first passed, then read from state."""
    state = types.SimpleNamespace(args=arguments(makers))
    passed = jit(lambda *args: drained(route(function, args)))
    from_state = jit(lambda *args: drained(route(function, state.args)))
    seen = []
    for changed in (None, None, *range(len(makers)), None):
        for call in (passed, from_state):
            state.args = tuple(map(refilled, state.args, arguments(makers, changed)))
            try:
                result = call(*state.args) if call is passed else call()
            except Exception as error:
                result = error
            if UNREPEATABLE.fullmatch(name_of(function)):
                result = type(result), getattr(result, "shape", None)
            seen.append((changed, described(result), [described(arg) for arg in state.args]))
    return seen, (passed, from_state)


def sweep(function, route):
    """Fails on a difference from eager. Gives the number of hits."""
    samples, hits = samples_for(function), 0
    assert samples, "no arguments were found for it: add some to BY_NAME in samples.py"
    for makers in samples:
        expected, _ = observe(function, makers, route, lambda target: target)
        actual, wrappers = observe(function, makers, route, functools.partial(tracer.jit, backend="python"))
        assert actual == expected, arguments(makers)
        hits += sum(tracer.stats(fast).hits for fast in wrappers)
    return hits


@pytest.mark.parametrize("route", ["directly", *(pytest.param(r, marks=pytest.mark.slow) for r in ("map", "partial"))])
@pytest.mark.parametrize("function", listed_functions(), ids=name_of)
def test_a_listed_function_agrees_with_eager(function, route):
    sweep(function, ROUTES[route])


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("function", [len, sorted, str.upper, dict.get, list.append, operator.add], ids=name_of)
def test_the_sweep_reaches_replays(function, route):
    assert sweep(function, route) > 0


def test_the_sweep_catches_a_function_that_is_listed_wrongly(monkeypatch):
    monkeypatch.setitem(BY_FUNCTION, id(len), (len, BY_FUNCTION[id(callable)][1]))  # As if it read nothing.
    with pytest.raises(AssertionError):
        sweep(len, ROUTES["directly"])


def hits_of(program):
    fast = tracer.jit(program, backend="python")
    for _ in range(WARM_CALLS + 1):
        fast(torch.ones(1))
    return tracer.stats(fast).hits


def is_unlisted_c_function(thing):
    return type(thing) is types.BuiltinFunctionType and id(thing) not in BY_FUNCTION


@pytest.mark.parametrize("module", [builtins, time, random, os, io, threading], ids=lambda module: module.__name__)
def test_no_other_c_function_leads_to_a_hit(module, monkeypatch):
    """Each is given a keyword that it does not take, so that it raises before it does anything."""
    monkeypatch.setattr("sys.breakpointhook", lambda: None)
    functions = {name: each for name, each in vars(module).items() if is_unlisted_c_function(each)}
    assert functions

    def is_replayed(function):
        def program(x):
            with contextlib.suppress(TypeError):
                function(no_such_keyword=None)
            return x + 1

        return hits_of(program) > 0

    replayed = {name for name, function in functions.items() if is_replayed(function)}
    assert replayed <= {"globals", "locals"}  # The hook that has the caller's frame follows these.


EFFECTS = [
    (print, ""),
    (open, os.devnull),
    (eval, "1"),
    (dir, 1),
    (time.time,),
    (time.perf_counter_ns,),
    (time.sleep, 0),
    (time.strftime, "%S"),
    (random.random,),
    (random.randint, 0, 9),
    (random.choice, "ab"),
    (random.gauss, 0, 1),
    (random.shuffle, [1, 2]),
    (random.Random,),
    (random.SystemRandom().random,),
    (os.urandom, 1),
    (os.getcwd,),
    (os.path.exists, os.devnull),
    (os.cpu_count,),
    (io.FileIO, os.devnull),
    (io.StringIO().write, "a"),
    (io.BytesIO(b"a").read,),
    (threading.Event().set,),
    (threading.RLock().acquire,),
    (threading.Lock().locked,),
    (threading.Semaphore().release,),
    (threading.active_count,),
    (threading.get_native_id,),
]


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("call", EFFECTS, ids=lambda call: name_of(call[0]))
def test_an_effect_never_leads_to_a_hit(call, route):
    def program(x):
        route(call[0], call[1:])
        return x + 1

    assert hits_of(program) == 0

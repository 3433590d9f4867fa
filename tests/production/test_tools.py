"""The jit beside the tools that also hook the interpreter or torch."""

import cProfile
import inspect
import io
import pdb  # noqa: T100
import pstats
import sys

import coverage
import torch
from torch.testing import assert_close

import tracer
from tests.replay import replaying, warm

SCALE = 2


def layer(x):
    hidden = x.sin()
    return hidden * SCALE


def afterwards():
    return "ran"


def exercise(monkeypatch):
    """Record, replay and change state under whatever tool is on, then give the tool something more to see."""
    fast, x = tracer.jit(layer), torch.randn(3)
    for scale in (3, 4):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_close(fast(x), x.sin() * scale)
        warm(fast, x)
        with replaying(fast):
            assert_close(fast(x), x.sin() * scale)
    afterwards()


def test_coverage_sees_the_function_and_what_follows(monkeypatch):
    measure = coverage.Coverage(data_file=None, include=[__file__], config_file=False)
    with measure.collect():
        exercise(monkeypatch)
    first_lines = {function.__code__.co_firstlineno + 1 for function in (layer, afterwards)}
    assert first_lines <= set(measure.get_data().lines(__file__))


def test_cprofile_keeps_profiling(monkeypatch):
    with cProfile.Profile() as profile:
        exercise(monkeypatch)
    assert "afterwards" in pstats.Stats(profile).get_stats_profile().func_profiles


def test_python_profile_function_is_put_back(monkeypatch):
    seen = []
    sys.setprofile(lambda frame, event, _: seen.append(frame.f_code))
    try:
        exercise(monkeypatch)
    finally:
        sys.setprofile(None)
    assert afterwards.__code__ in seen


def test_pdb_stops_inside_and_the_wrapper_recovers():
    fast, x, screen = tracer.jit(layer), torch.randn(3), io.StringIO()
    last_line = inspect.getsourcelines(layer)[1] + 2
    commands = f"tbreak {__file__}:{last_line}\ncontinue\np ('rows', len(hidden))\n" + "continue\n" * 5
    debugger = pdb.Pdb(stdin=io.StringIO(commands), stdout=screen, nosigint=True, readrc=False)
    assert_close(debugger.runcall(warm, fast, x), layer(x))
    assert "('rows', 3)" in screen.getvalue()
    warm(fast, x)
    with replaying(fast):
        assert_close(fast(x + 1), layer(x + 1))


def test_torch_profiler_with_stacks_defers_recording_and_sees_replays():
    fast, x = tracer.jit(layer), torch.randn(3)
    with torch.profiler.profile(with_stack=True):
        profiler = sys.getprofile()
        for _ in range(20):
            assert_close(fast(x), layer(x))
        assert sys.getprofile() is profiler
    warm(fast, x)
    with torch.profiler.profile(with_stack=True) as profile, replaying(fast):
        fast(x)
    assert sum(event.name == "aten::sin" for event in profile.events()) == 1


def test_torch_profiler_sees_recorded_and_replayed_operations():
    fast, x = tracer.jit(layer), torch.randn(3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        warm(fast, x)
        with replaying(fast):
            out = fast(x)
    assert_close(out, layer(x))
    assert sum(event.name == "aten::sin" for event in profile.events()) == tracer.stats(fast).calls

"""Importing and recording stay cheap as things grow."""

import statistics
import subprocess
import sys

import tracer
from tests.cases.kit import tiny_llama, tokens
from tests.replay import warm

# Naming `jit` loads all that is put off until first use.
TIMED_IMPORT = "import time, torch; t = time.perf_counter(); from tracer import jit; print(time.perf_counter() - t)"


def test_import(report, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # An installed package has its bytecode.
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path))
    times = [float(subprocess.check_output([sys.executable, "-c", TIMED_IMPORT])) for _ in range(6)]
    report("import tracer and its jit after torch: milliseconds", statistics.median(times[1:]) * 1e3, at_most=50)


def test_recording_is_linear(compare, report):
    deep, usual, ids = tiny_llama(layers=300), tiny_llama(layers=30), tokens(1, 8)
    times = compare(deep=lambda: warm(tracer.jit(deep), ids), usual=lambda: warm(tracer.jit(usual), ids), rounds=3)
    report("recording: time a layer at 300 layers / at 30", times["deep"] / times["usual"] / 10, at_most=1.2)

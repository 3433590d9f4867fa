"""Machine code: its cache on disk, and running it from threads and forked workers."""

import errno
import io
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from tests.backends.guarded import natively
from tracer.backends.kernels.linear import feed_forward, linear
from tracer.backends.native import compiler, loader, plan, store


@pytest.fixture
def restart(built_for, monkeypatch, tmp_path):
    """Gives the cache an empty folder. A call forgets all loaded code, multiplies, and says how much it compiled."""
    built_for("native")
    plan._bridge()
    monkeypatch.setenv("TRACER_CACHE_DIR", str(tmp_path / "cache"))
    compile_text, compiled = compiler._compile, []
    monkeypatch.setattr(compiler, "_compile", lambda *args: compiled.append(1) or compile_text(*args))

    monkeypatch.setattr(plan, "_stage_address", plan._stage_address.__wrapped__)

    def restart():
        compiled.clear()
        x, weight = torch.randn(1, 40), torch.randn(30, 40)
        torch.testing.assert_close(natively(linear, x, weight), F.linear(x, weight))
        return len(compiled)

    return restart


def test_code_is_compiled_once(restart):
    assert [restart(), restart()] == [1, 0]


@pytest.mark.parametrize(
    "damage", [lambda code: b"", lambda code: code[:-9], lambda code: code[:99] + b"x" + code[100:]]
)
def test_a_damaged_cache_is_repaired(restart, damage):
    restart()
    for file in store.folder().iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert [restart(), restart()] == [1, 0]


def test_a_cache_that_cannot_be_written_costs_only_time(restart):
    store.folder().write_text("a file is in the way")
    assert [restart(), restart()] == [1, 1]


def test_another_version_of_the_kernels_is_not_loaded(restart, monkeypatch):
    restart()
    monkeypatch.setattr(store, "sources_digest", lambda: "another")
    assert restart() == 1


def test_a_timeout_from_a_signal_handler_is_the_callers(restart, monkeypatch):
    def time_out(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(os, "replace", lambda *_: signal.raise_signal(signal.SIGUSR1))
            restart()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not list(store.folder().iterdir())


def test_a_terminal_is_told_what_the_wait_is_for(restart, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    restart()
    assert "compiling the kernel few_rows" in terminal.getvalue() and terminal.getvalue().endswith("\r\x1b[K")


def test_torchs_kernels_run_where_new_code_may_not(restart, monkeypatch):
    def refuse(image):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(loader, "make_executable", refuse)
    x, weight = torch.randn(1, 40), torch.randn(30, 40)
    assert torch.equal(linear(x, weight), F.linear(x, weight))


def test_an_unknown_processor_name_is_refused(built_for):
    with pytest.raises(ValueError, match="TRACER_CPU is 'avx3'. Set it to"):
        built_for("avx3")


def block(seed):
    x, up, down = (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for shape in BLOCK_SHAPES)
    return feed_forward(x, up=up, down=down, activation="relu")


BLOCK_SHAPES = (40, 128), (256, 128), (128, 256)


def test_threads_have_workspaces_of_their_own():
    expected = [block(seed) for seed in range(60)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(block, range(60)), expected))


def test_data_loader_workers(built_for):
    built_for("native")
    expected = [natively(block, seed) for seed in range(4)]
    # Only a fork inherits this process's OpenMP. The default would also start the fork server of tests/cases too early.
    workers = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(range(4), batch_size=None, collate_fn=block, **workers)
    assert all(torch.equal(*both) for both in zip(loader, expected, strict=True))


SCRIPT = """
import hashlib, torch, tracer
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256)).requires_grad_(False)
fast, x = tracer.jit(model), torch.randn(20, 256)
results = [fast(x) for _ in range(30)]
assert all(torch.equal(result, results[-1]) for result in results[4:])
assert torch.allclose(results[-1], model(x), atol=1e-5)
print(hashlib.sha256(repr([result.tolist() for result in results]).encode()).hexdigest())
"""


@pytest.mark.slow
def test_processes_that_race_for_an_empty_cache_get_the_same_bits(tmp_path):
    environment = os.environ | {"TRACER_CACHE_DIR": str(tmp_path)}
    runs = [subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (run.communicate()[0] for run in runs)
    assert first and first == second
    warm = f"{SCRIPT}\nimport sys; assert 'llvmlite.binding' not in sys.modules"
    assert subprocess.check_output([sys.executable, "-c", warm], env=environment) == first


@pytest.mark.slow
def test_torchs_kernels_run_without_llvmlite():
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['llvmlite'] = None\n{SCRIPT}"], check=True)

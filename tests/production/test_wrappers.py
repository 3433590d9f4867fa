"""A wrapper can be copied, moved, saved and inspected as its original can."""

import copy
import inspect
import io
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tracer
from tests.replay import replaying, warm

X = torch.linspace(-1, 1, 8).view(2, 4)


def scaled(x: torch.Tensor, scale: float = 2.0, *, shift: int = 0) -> torch.Tensor:
    """Scales and shifts."""
    return x * scale + shift


@tracer.jit
def decorated(x):
    return x.sin()


def replayed(fast, x):
    warm(fast, x)
    with replaying(fast):
        return fast(x).detach()


def saved_and_loaded(fast):
    file = io.BytesIO()
    torch.save(fast, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


every_copy = pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast)), saved_and_loaded],
    ids=["deepcopy", "pickle", "torch.save"],
)


@every_copy
def test_copy_of_a_warm_module_has_weights_of_its_own(model, duplicate):
    fast = tracer.jit(model)
    expected = replayed(fast, X)
    twin = duplicate(fast)
    assert_close(replayed(twin, X), expected)
    twin.get_parameter("2.bias").data.add_(1)
    assert_close(twin(X), expected + 1)
    assert_close(fast(X), expected)


@every_copy
def test_copy_of_a_parent_keeps_its_jitted_submodule(model, duplicate):
    model[0] = tracer.jit(model[0])
    expected = warm(model, X)
    twin = duplicate(model)
    warm(twin, X)
    with replaying(twin[0]):
        assert_close(twin(X), expected)
    assert twin[0].weight is not model[0].weight


@every_copy
def test_copy_of_a_function(duplicate):
    for fast, expected in ((tracer.jit(scaled), X * 2), (decorated, X.sin())):
        warm(fast, X)
        assert_close(replayed(duplicate(fast), X), expected)


def test_wrappers_replay_in_a_spawned_process(model):
    wrappers = [tracer.jit(model), tracer.jit(scaled), decorated]
    expected = [replayed(fast, X) for fast in wrappers]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_close(list(pool.map(replayed, wrappers, [X] * 3, timeout=120)), expected)


def test_to_returns_the_wrapper_and_converts_the_original(model):
    fast = tracer.jit(model)
    warm(fast, X)
    assert fast.to(torch.float64) is fast
    assert model[0].weight.dtype == torch.float64
    assert_close(replayed(fast, X.double()), model(X.double()))


def test_to_converts_buffers_and_train_reaches_the_original():
    norm = nn.BatchNorm1d(4)
    fast = tracer.jit(norm).double().eval()
    assert norm.running_mean is fast.running_mean
    assert (norm.running_mean.dtype, norm.training, fast.training) == (torch.float64, False, False)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("nested", [False, True], ids=["root", "submodule"])
def test_state_dict_has_the_original_keys_and_loads(model, nested, assign):
    place = nn.Sequential if nested else lambda module: module
    other = place(copy.deepcopy(model))
    for weight in other.parameters():
        weight.data.normal_()
    holder = place(tracer.jit(model))
    warm(holder, X)
    assert list(holder.state_dict()) == list(other.state_dict()) == [name for name, _ in holder.named_parameters()]
    holder.load_state_dict(other.state_dict(), assign=assign)
    assert_close(holder(X), other(X))
    assert_close(model(X), other(X))


def test_signature_name_and_docstring_are_kept(model):
    fast = tracer.jit(scaled)
    assert inspect.signature(fast) == inspect.signature(scaled)
    assert (fast.__name__, fast.__doc__, fast.__module__) == ("scaled", "Scales and shifts.", __name__)
    assert inspect.signature(tracer.jit(model).forward) == inspect.signature(model.forward)


TYPED_USE = """\
import tracer

@tracer.jit
def bare(count: int) -> str: return ""

@tracer.jit(strict=True)
def with_options(count: int) -> str: return ""

text: str = bare(1) + with_options(1)
bare("one")
with_options("one")
"""


@pytest.mark.slow
def test_type_checker_sees_the_signature():
    command = [sys.executable, "-m", "mypy", "--config-file=", "--follow-imports=silent", "-c", TYPED_USE]
    report = subprocess.run(command, capture_output=True, text=True, check=False, cwd=Path(__file__).parents[2]).stdout
    assert [line.split(":")[1] for line in report.splitlines() if ": error:" in line] == ["10", "11"], report


def test_other_tracers_see_the_original(model):
    fast, x = tracer.jit(model.eval()), torch.randn(3, 4)
    warm(fast, x)
    for traced in (torch.export.export(fast, (x,)).module(), torch.compile(fast, backend="eager", fullgraph=True)):
        torch.testing.assert_close(traced(x), model(x))

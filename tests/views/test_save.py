"""A saved trace runs without tracer and without the model."""

import collections
import dataclasses
import functools
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tracer
from tests.cases.kit import tiny_llama, tokens
from tests.replay import warm
from tests.snapshot import assert_same
from tests.views.kit import Stack, trace_of

X = torch.ones(2, 8)
WITHOUT_TRACER = """
import sys, torch
sys.modules["tracer"] = None
from saved import load
x, expected = torch.load("data.pt")
assert torch.equal(load(torch.load("weights.pt"))(x), expected)
"""
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: torch.Tensor


class Tagged(list):
    pass


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(trace, weights=None):
        trace.save(tmp_path / "saved.py", overwrite=True)
        return runpy.run_path(tmp_path / "saved.py")["load"](trace.weights() if weights is None else weights)

    return save_and_load


def test_it_runs_in_a_process_without_tracer(tmp_path):
    model = Stack(width=128)
    x = torch.randn(2, 128)
    trace = trace_of(model, x, backend="auto")
    trace.save(tmp_path / "saved.py")
    torch.save(trace.weights(), tmp_path / "weights.pt")
    torch.save((x, model(x)), tmp_path / "data.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_TRACER], cwd=tmp_path, check=True)


def test_it_takes_another_models_state_dict(reloaded):
    other = Stack()
    assert torch.equal(reloaded(trace_of(Stack(), X), other.state_dict())(X), other(X))


def test_a_language_model_gives_its_output_class_and_cache(reloaded, tmp_path):
    model, ids = tiny_llama(), tokens(1, 8)
    assert_same(reloaded(trace_of(model, ids, backend="auto"))(ids), model(ids), rtol=0, atol=0)
    assert "from tracer" not in (tmp_path / "saved.py").read_text()


def test_a_decoding_step_needs_nothing_of_tracer(reloaded, tmp_path):
    fast = tracer.jit(tiny_llama(), backend="python")
    fast.generate(tokens(1, 4), min_new_tokens=5, max_new_tokens=5, do_sample=False)
    reloaded(tracer.last_trace(fast))
    assert "from tracer" not in (tmp_path / "saved.py").read_text()


def test_a_returned_partial_needs_nothing_of_tracer(reloaded, tmp_path):
    function = reloaded(trace_of(lambda x: functools.partial(torch.add, x * 2), X))
    assert torch.equal(function(X)(1), X * 3)
    assert "from tracer" not in (tmp_path / "saved.py").read_text()


def test_a_submodule_is_saved_as_it_was_recorded(reloaded):
    model = Stack(width=128)
    x = torch.randn(2, 128)
    part = trace_of(model, x, backend="auto").submodule("layers.2")
    assert set(part.weights()) == {f"layers.2.{name}" for name in model.layers[2].state_dict()}
    assert torch.equal(reloaded(part)(x), model.layers[2](x))


def containers(x):
    tagged, ring = Tagged([x + 1]), collections.deque([x * 2], maxlen=3)
    tagged.tag, groups = "tag", collections.defaultdict(list, a=[x - 1])
    tagged.append(tagged)
    ordered = collections.OrderedDict(b=x.sin())
    return Pair(x.cos(), x.shape), Frozen(x.exp()), tagged, ring, groups, ordered, types.SimpleNamespace(y=-x), {1}


def constants(x):
    with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu"):
        y = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    return torch.ops.aten.add.Tensor(y, y), x * 2j, x.to(torch.device("cpu")).max(0), x.clamp(max=float("inf"))


def clashing_names(weights, load, check_input, new):
    return Frozen(weights + load + check_input + new)


@pytest.mark.parametrize("function", [containers, constants, clashing_names])
def test_nothing_but_tensors_is_left_to_the_weights(function, reloaded):
    args = [torch.randn(3, 3) for _ in range(function.__code__.co_argcount)]
    assert_same(reloaded(trace_of(function, *args), {})(*args), function(*args), rtol=0, atol=0)


def test_what_cannot_be_imported_is_among_the_weights(reloaded):
    local = collections.namedtuple("local", "y")
    trace = trace_of(lambda x: local(x + 1), X)
    assert list(trace.weights().values()) == [local]
    assert type(reloaded(trace)(X)) is local


def test_users_text_stays_text(reloaded):
    key = '"""\'\nraise SystemExit #\\'
    table = {key: torch.ones(8)}
    function = reloaded(trace_of(lambda batch: {key: batch[key] + table[key]}, {key: X}))
    assert torch.equal(function(X)[key], X + 1)


def test_inputs_are_checked(reloaded):
    function = reloaded(trace_of(lambda x: x / len(x) if x.sum() > 0 else x, X))
    with pytest.raises(ValueError, match=r"x was traced as torch.float32 \[2, 8\], but is torch.float32 \[3, 8\]"):
        function(torch.ones(3, 8))
    with pytest.raises(Exception, match=r"another path .* at check\(.*\)  # test_save.py:\d+"):
        function(-X)


def test_sizes_that_varied_may_vary(reloaded):
    fast = tracer.jit(lambda x: x.sum(0) / x.shape[0])
    for rows in (2, 3, 4):
        warm(fast, torch.ones(rows, 8))
    assert torch.equal(reloaded(tracer.last_trace(fast))(torch.ones(9, 8)), torch.ones(8))


def test_missing_weights_are_named(reloaded):
    with pytest.raises(KeyError, match="layers.0.up.weight.*trace.weights"):
        reloaded(trace_of(Stack(), X), {})


def test_a_file_is_replaced_only_on_request_and_only_whole(tmp_path, monkeypatch):
    path, trace = tmp_path / "mine.py", trace_of(Stack(), X)
    path.write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        trace.save(path)

    def fill_the_disk(self, text, **_):
        self.write_bytes(text[:10].encode())
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(OSError, match="mine.py: No space"):
        trace.save(path, overwrite=True)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("mine.py", "mine")]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder .*absent"):
        trace_of(Stack(), X).save(tmp_path / "absent" / "saved.py")

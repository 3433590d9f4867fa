"""`tracer.save` writes every path and the weights, and the result loads with torch alone."""

import collections
import runpy
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import tracer
from tests.cases.kit import cache_name, tiny_llama, tokens
from tests.replay import warm
from tests.snapshot import assert_same
from tests.views.kit import Stack

X = torch.ones(2, 8)
WITH_TORCH_ALONE = """
import sys, torch
sys.modules.update(dict.fromkeys(["tracer", "transformers", "safetensors"]))
import model
bert = model.load()
for inputs, expected in torch.load("data.pt"):
    output = bert(**inputs)
    assert output.last_hidden_state is output["last_hidden_state"] is output[0] and output.attentions is None
    torch.testing.assert_close(output[0], expected)
"""


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(fast, *weights):
        tracer.save(fast, tmp_path / "model.py", overwrite=True)
        return runpy.run_path(tmp_path / "model.py")["load"](*weights)

    return save_and_load


def traced(target, *calls):
    fast = tracer.jit(target)
    for args in calls:
        warm(fast, *args)
    return fast


def batch(rows, length, padding):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[-1, length - padding :] = 0
    return {"input_ids": torch.randint(1, 32, (rows, length)), "attention_mask": mask}


def test_padded_batches_and_single_sentences_run_with_torch_alone(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=32, **sizes)).eval()
    fast = tracer.jit(bert)
    for size in [(2, 5, 1), (3, 6, 2), (4, 7, 1), (1, 4, 0), (1, 8, 0)]:
        warm(fast, **batch(*size))
    tracer.save(fast, tmp_path / "model.py")
    torch.save([(inputs, bert(**inputs)[0]) for inputs in (batch(5, 9, 3), batch(1, 11, 0))], tmp_path / "data.pt")
    subprocess.run([sys.executable, "-c", WITH_TORCH_ALONE], cwd=tmp_path, check=True)
    inputs = batch(5, 9, 3)
    assert_same(runpy.run_path(tmp_path / "model.py")["load"]()(**inputs), bert(**inputs), rtol=1e-5, atol=1e-5)


def test_a_cache_that_one_path_returns_fits_the_next(reloaded):
    model = tiny_llama()
    fast, name = tracer.jit(model), cache_name(model)
    for length in (3, 4):
        cache = warm(fast, tokens(1, length))[name]
        for _ in range(3):
            fast(tokens(1, 1), **{name: cache})
    saved, ids = reloaded(fast), tokens(1, 9)
    cache = saved(ids[:, :7])[name]
    for place in (7, 8):
        logits = saved(ids[:, place : place + 1], **{name: cache}).logits
    torch.testing.assert_close(logits, model(ids).logits[:, -1:])


def test_the_weights_are_safetensors_under_the_models_names(reloaded, tmp_path):
    model, other = Stack(), Stack()
    reloaded(fast := traced(model, [X]))
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))
    safetensors.torch.save_file(other.state_dict(), tmp_path / "other.safetensors")
    for weights in (other.state_dict(), tmp_path / "other.safetensors"):
        assert torch.equal(reloaded(fast, weights)(X), other(X))
    with pytest.raises(ValueError, match=r"weight was traced as .*\[32, 8\]"):
        reloaded(fast, Stack(width=4).state_dict())


def test_weights_keep_their_dtypes_and_strides(reloaded):
    weights = [torch.randn(8, 3).T, torch.randn(8).expand(3, 8), torch.rand(8) > 0.5, torch.randn(()).bfloat16(), X[:0]]

    def read(x):
        return weights[0].T.view(-1), weights[1] + x[0], weights[2] & True, weights[3] * 2, weights[4] + 1

    assert_same(reloaded(traced(read, [X]))(X), read(X), rtol=0, atol=0)


@pytest.mark.parametrize(
    "args", [(X, "max"), (X.double(), "sum"), (X[0], "sum"), ([X], "sum"), (X,), (X, "sum", 1), (X[:, :3], "sum")]
)
def test_arguments_that_no_path_fits_are_refused(args, reloaded):
    saved = reloaded(traced(lambda x, how: x.sum() if how == "sum" else x.mean(), (X, "sum"), (X, "mean")))
    assert (saved(X, "sum"), saved(X, "mean")) == (16, 1)
    with pytest.raises(Exception, match=r"no saved path fits(?s:.*)path 1 takes \(x: f32\[2,8\]"):
        saved(*args)


def test_a_write_before_a_failed_check_happens_once(reloaded):
    def grow(x):
        return x + 1 if x.mul_(2).sum() > 0 else x - 1

    saved = reloaded(traced(grow, [X.clone()], [-X]))
    for x in (X, -X):
        ours, theirs = x.clone(), x.clone()
        assert_same((saved(ours), ours), (grow(theirs), theirs), rtol=0, atol=0)


def test_paths_of_an_earlier_state_of_the_model_are_left_out(reloaded):
    model = Stack()
    fast = traced(model, [X], [X[0]])
    del model.layers[5]
    with pytest.raises(ValueError, match="has changed since"):
        reloaded(fast)
    warm(fast, X)
    saved = reloaded(fast)
    assert torch.equal(saved(X), model(X))
    with pytest.raises(Exception, match="no saved path"):
        saved(X[0])


def test_a_class_that_cannot_be_imported_is_imitated(reloaded):
    pair = collections.namedtuple("pair", "low high")
    low, high = result = reloaded(traced(lambda x: pair(x - 1, x + 1), [X]))(X)
    assert (type(result).__name__, result.low is low, result.high is high) == ("pair", True, True)


def test_buffers_go_on_changing(reloaded):
    norm = nn.BatchNorm1d(8)
    saved = reloaded(traced(lambda x: norm(x) + norm.running_mean, [X]))
    for _ in range(2):
        assert torch.equal(saved(X), norm(X) + norm.running_mean)


def test_what_cannot_be_saved_is_refused_with_the_cause(reloaded, tmp_path):
    generator, model = torch.Generator(), Stack()
    with pytest.raises(ValueError, match="Call it first"):
        reloaded(tracer.jit(model))
    with pytest.raises(ValueError, match="not replayed whole(?s:.*)print"):
        reloaded(traced(lambda x: print(model(x).sum().item()) or model(x), [X]))
    with pytest.raises(ValueError, match="generator"):
        reloaded(traced(lambda x: x + torch.rand(8, generator=generator), [X]))
    with pytest.raises(ValueError, match="must end in .py"):
        tracer.save(traced(model, [X]), tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.py", "model.safetensors"])
def test_neither_file_is_replaced_unasked(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match=f"{name} exists.*overwrite=True"):
        tracer.save(traced(Stack(), [X]), tmp_path / "model.py")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "mine")]


def test_a_damaged_file_of_weights_is_named(reloaded, tmp_path):
    reloaded(traced(Stack(), [X]))
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="model.safetensors is cut short"):
        runpy.run_path(tmp_path / "model.py")["load"]()


def test_what_was_traced_in_inference_mode_is_saved_outside_it(reloaded):
    fast = tracer.jit(model := nn.Linear(8, 2))
    with torch.inference_mode():
        warm(fast, X)
    assert_same(model(X).detach(), reloaded(fast)(X).detach())

"""Folding hides what repeats, and nothing that differs."""

import ast

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracer
from tests.cases.kit import tiny_llama, tokens
from tests.views.kit import Block, Stack, trace_of

X = torch.ones(2, 8)


def folded(*args, **kwargs):
    text = str(trace_of(*args, **kwargs).fold())
    ast.parse(text)
    return text


@pytest.mark.parametrize("backend", ["python", "auto"])
def test_thirty_layers_and_their_cache_read_in_a_hundred_lines(backend):
    text = folded(tiny_llama(layers=30), tokens(1, 8), backend=backend)
    assert len(text.splitlines()) <= 100
    assert "# model.layers.1 to 29: as model.layers.0" in text
    assert text.count("new(DynamicLayer") == 1
    assert "29 more times" in text


def test_a_decoding_step_folds_its_inputs_and_its_write_back():
    fast = tracer.jit(tiny_llama(layers=12), backend="python")
    fast.generate(tokens(1, 4), min_new_tokens=6, max_new_tokens=6, do_sample=False)
    lines = str(tracer.last_trace(fast).fold()).splitlines()
    assert any(" to 11: as model.layers." in line for line in lines)
    assert "*_):" in lines[0]
    assert sum(".keys = " in line for line in lines) == 1


def test_a_layer_with_another_constant_is_shown():
    model = Stack()
    model.layers[3].scale = 0.25
    text = folded(model, X)
    assert "layers.1 to 2: as layers.0" in text
    assert "* 0.25" in text
    assert "layers.4 to 5: as layers.0" in text


def test_a_layer_with_other_wiring_is_shown():
    class Square(nn.Module):
        def __init__(self, of_input):
            super().__init__()
            self.of_input = of_input

        def forward(self, x):
            y = x.sin().cos().tanh()
            return y * (x if self.of_input else y)

    assert "..." not in folded(nn.Sequential(Square(True), Square(False)), X)
    assert "1: as 0" in folded(nn.Sequential(Square(True), Square(True)), X)


@pytest.mark.parametrize("place", [1, 3, 5])
def test_a_layer_that_lacks_a_call_is_shown(place):
    model = Stack()
    for layer in (*model.layers[:place], *model.layers[place + 1 :]):
        layer.up = nn.Sequential(layer.up, nn.ReLU())
    assert f"layers_{place}_down_weight" in folded(model, X)


def test_what_the_first_layer_computes_for_all_does_not_stop_the_fold():
    class Biased(Block):
        def forward(self, x, bias):
            bias = torch.arange(8.0) if bias is None else bias
            return super().forward(x + bias), bias

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Biased() for _ in range(5))

        def forward(self, x, bias=None):
            for layer in self.layers:
                x, bias = layer(x, bias)
            return x

    assert "layers.1 to 4: as layers.0 without 1 of its calls" in folded(Model(), X)


def test_alternating_layers_fold_into_one_line():
    model = nn.Sequential(*(Block(scale=0.5 + index % 2) for index in range(10)))
    assert "2 to 9: as 0 or 1" in folded(model, X)


class Squash(nn.Module):
    def forward(self, x):
        return x.tanh()


@pytest.mark.parametrize("shared", [nn.Tanh(), Squash()], ids=["of torch", "of the user"])
def test_layers_that_share_a_module_fold(shared):
    model = Stack()
    for layer in model.layers:
        layer.up = nn.Sequential(layer.up, shared)
    assert "layers.1 to 5: as layers.0" in folded(model, X)


def test_a_loop_without_modules_folds():
    def iterate(x):
        for _ in range(50):
            x = torch.sin(x) + 1
        return x

    text = folded(iterate, X)
    assert text.count("torch.sin") == 1
    assert "49 more times: as the last 2 calls" in text


def test_blocks_nest_as_in_the_full_source():
    layer = nn.Linear(X.shape[-1], X.shape[-1])

    def mixed(x):
        with torch.autocast("cpu"):
            hidden = layer(x)
            with torch.autocast("cpu", enabled=False):
                hidden = hidden.float().sin()
            return layer(hidden)

    with torch.enable_grad():
        trace = trace_of(mixed, X)
    full, short = (
        [line for line in str(text).splitlines() if line.lstrip().startswith("with ")] for text in (trace, trace.fold())
    )
    assert len(full) == 3
    assert short == full


def test_names_are_those_of_the_full_source():
    trace = trace_of(Stack(), X)
    names = {node.id for node in ast.walk(ast.parse(str(trace.fold()))) if isinstance(node, ast.Name)}
    assert names <= {node.id for node in ast.walk(ast.parse(str(trace))) if isinstance(node, ast.Name)}


def test_chained_expressions_compute_the_same():
    def formula(x, y):
        z = (-(x - y)).abs() * (x + y).sum(-1, keepdim=True) - (x * y)[0] / (2 - x).pow(2)
        with torch.autocast("cpu"):
            return (z @ z.T).float() - (y - (x - y)).sum()

    x, y = torch.randn(3, 3), torch.randn(3, 3)
    trace = trace_of(formula, x, y)
    assert len(trace.fold().rows) < len(trace.source.lines) - 8
    namespace = dict(trace.source.namespace)
    exec(str(trace.fold()), namespace)
    assert torch.equal(namespace["formula"](x, y), formula(x, y))


def test_checks_stay_in_view():
    assert "check(x.sum() > 0)  # test_fold.py:" in folded(lambda x: x + 1 if x.sum() > 0 else x - 1, X)


def test_no_line_passes_120_columns():
    name = "a_name_that_goes_on_and_on_" * 2

    def long(**batch):
        total = torch.stack(list(batch.values())).sum(0)
        return {f"{key} {'and more ' * 20}": tensor + total for key, tensor in batch.items()}

    for text in (folded(long, **{name + letter: X + 1 for letter in "abcdefgh"}), folded(tiny_llama(), tokens(1, 8))):
        assert max(map(len, text.splitlines())) <= 120


def test_a_cache_takes_one_line_of_the_guards():
    fast = tracer.jit(tiny_llama(layers=12), backend="python")
    fast.generate(tokens(1, 4), min_new_tokens=6, max_new_tokens=6, do_sample=False)
    guards = [line for line in str(tracer.last_trace(fast).fold()).splitlines() if line.startswith("    #   ")]
    (line,) = [line for line in guards if "layers" in line]
    assert "DynamicCache with 24 tensors" in line


def test_default_arguments_are_left_out():
    def model(x, weight):
        y = F.dropout(F.gelu(F.linear(x, weight, None), approximate="none"), 0.5, False, False)
        return y.sum(1, keepdim=False) + F.gelu(y, approximate="tanh").sum(1, keepdim=True)

    text = folded(model, X, X + 1)
    assert not any(default in text for default in ("None", "'none'", "inplace", "keepdim=False"))
    assert "approximate='tanh'" in text
    assert "keepdim=True" in text


def test_a_statement_of_the_source_is_one_statement():
    def classify(x, weight):
        hidden = x.relu()
        logits = (hidden @ weight.T).mul(2) - hidden.sum(-1, keepdim=True)
        probs = logits.softmax(-1)
        return probs

    lines = [line.partition("#")[0].strip() for line in folded(classify, X, X + 1).splitlines()[1:]]
    assert [line for line in lines if line] == [
        "hidden = x.relu()",
        "logits = hidden @ weight.T * 2 - hidden.sum(-1, keepdim=True)",
        "probs = logits.softmax(-1)",
        "return probs",
    ]


def test_a_temporary_is_not_moved_past_a_write():
    text = folded(lambda x: (y := x.clone()).sin() + y.add_(1), X)
    assert text.index(".sin()") < text.index(".add_(1)")

"""One submodule, the guards in full, and the difference between two traces."""

import pytest
import torch

import tracer
from tests.replay import warm
from tests.views.kit import Block, Stack, trace_of

X = torch.ones(2, 8)


@pytest.mark.parametrize("backend", ["python", "auto"])
def test_a_submodule_is_a_trace_that_runs(backend):
    model = Stack(layers=12)
    part = trace_of(model, X, backend=backend).submodule("layers.1")
    part.check()
    assert "layers_1_up_weight" in str(part)
    assert "layers_10" not in str(part)
    torch.testing.assert_close(part.function(X.clone()), model.layers[1](X))


def test_a_submodule_may_be_called_model():
    outer = torch.nn.Sequential()
    outer.model = Stack()
    assert len(trace_of(outer, X).submodule("model").steps) == len(trace_of(outer.model, X).steps)
    outer.model = Block()
    assert len(trace_of(outer, X).submodule("model").steps) == 5


def test_a_submodule_may_be_a_container_or_a_leaf():
    trace = trace_of(Stack(), X)
    assert len(trace.submodule("layers").steps) == len(trace.steps) - 1
    assert len(trace.submodule("layers.0.up").steps) == 1


@pytest.mark.parametrize(
    ("path", "advice"), [("layer.1", "Did you mean 'layers.1'"), ("up", "'layers.0.up'"), ("zzz", "'layers', 'head'")]
)
def test_a_wrong_path_gets_a_suggestion(path, advice):
    with pytest.raises(LookupError, match=advice):
        trace_of(Stack(), X).submodule(path)


def test_guards_are_listed_in_full():
    trace = trace_of(Stack(), X)
    assert str(trace.list_guards()).count("\n") == len(list(trace.guards.lines()))
    heading, *found = str(trace.list_guards("layers.2.scale")).splitlines()
    assert "1 with 'layers.2.scale'" in heading
    assert found == ["  model.layers.2.scale: 0.5"]


def changes(old, new, **options):
    lines = str(old.diff(new, **options)).splitlines()[2:]
    return [line[0] + line[1:].strip() for line in lines if line[0] in "+-"]


def test_equal_traces_have_no_diff():
    model = Stack()
    assert str(trace_of(model, X).diff(trace_of(model, X))) == "The traces are the same."


def test_a_diff_shows_the_guard_and_the_call_that_changed():
    model = Stack()
    old = trace_of(model, X)
    model.layers[0].scale = 0.75
    found = changes(old, trace_of(model, X), fold=False)
    assert found[:2] == ["-model.layers.0.scale: 0.5", "+model.layers.0.scale: 0.75"]
    assert len(found) == 4
    assert "* 0.75" in found[3]


def test_other_shapes_are_told_once():
    model = Stack()
    found = changes(trace_of(model, X), trace_of(model, torch.ones(3, 8)))
    assert found == ["-x: f32[2,8]", "+x: f32[3,8]", "-def Stack(x):  # f32[2,8]", "+def Stack(x):  # f32[3,8]"]


def test_renumbered_values_are_no_difference():
    def grow(x, extra):
        y = x.exp() if extra else x
        for power in range(2, 9):
            y = y.exp()
            y = y * y + power
        return y

    found = changes(trace_of(grow, X, False), trace_of(grow, X, True))
    assert not any(f"+ {power}" in line for line in found for power in range(3, 9))
    assert any(line.startswith("+") and "x.exp()" in line for line in found)


def test_swapped_operands_are_a_difference():
    def subtract(x, swap):
        a, b = x.sin(), x.cos()
        return a, b, (b - a if swap else a - b)

    fast = tracer.jit(subtract, backend="python")
    for swap in (False, True):
        warm(fast, X, swap)
    assert [line.split("  #")[0] for line in changes(*tracer.traces(fast))[2:]] == [
        "-sub = a - b",
        "+sub = b - a",
    ]


def test_a_difference_inside_folded_layers_is_found():
    model = Stack()
    old = trace_of(model, X)
    model.layers[3].up = model.layers[2].up
    assert any("layers_3_up_weight" in line for line in changes(old, trace_of(model, X)))


def test_diff_wants_a_trace():
    with pytest.raises(TypeError, match="tracer.traces"):
        trace_of(Stack(), X).diff(Stack())

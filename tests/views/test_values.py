"""Every intermediate by name, the first NaN, and where two runs part."""

import copy
import math
import re

import pytest
import torch
from torch import nn

from tests.cases.kit import tiny_llama, tokens
from tests.views.kit import Stack, trace_of

X = torch.ones(2, 8)
every_backend = pytest.mark.parametrize("backend", ["python", "auto"])


def values_of(function, *args, backend="python"):
    return trace_of(function, *copy.deepcopy(args), backend=backend).values(*args)


def test_each_name_gives_its_tensor_as_it_was_made():
    def steps(x):
        sin = x.sin()
        sin[0] = 7
        return sin.exp()

    values = values_of(steps, X)
    assert list(values) == ["x", "sin", "sin after __setitem__", "exp"]
    assert torch.equal(values["sin"], X.sin())
    assert values["sin after __setitem__"][0, 0] == 7
    assert torch.equal(values["exp"], steps(X))
    assert values.first_non_finite is None


@every_backend
def test_nothing_of_the_callers_changes(backend):
    norm, generator = nn.BatchNorm1d(3), torch.Generator().manual_seed(1)

    def step(x, row, log):
        x.view(-1).mul_(2)
        log.append(norm(x) + torch.rand(3) + torch.rand(3, generator=generator))
        return row + 0

    x = torch.randn(4, 3)
    trace = trace_of(lambda x, row: step(x, row, []), x, x[0], backend=backend)
    watched = [x, *norm.buffers()]
    before = [*map(torch.clone, watched), torch.get_rng_state(), generator.get_state()]
    *_, last = trace.values(x, x[0]).values()
    assert all(map(torch.equal, before, [*watched, torch.get_rng_state(), generator.get_state()]))
    assert torch.equal(last, 2 * x[0])  # The copies share memory as the arguments do.


def test_the_first_nan_is_named_with_its_module_and_line_among_folded_layers():
    model = Stack(layers=30)
    model.layers[17].up = nn.Sequential(model.layers[17].up, Root())
    values = values_of(model, X)
    assert values[values.first_non_finite].isnan().any()
    lines = str(values).splitlines()
    assert re.search(r"first NaN is in \w+ in layers.17.up.1 at test_values.py:\d+", lines[0])
    assert len(lines) < 35
    assert any("layers.18 to 29" in line and " NaN" in line for line in lines)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def test_an_infinity_in_a_mask_is_not_the_fault():
    def attend(scores, hidden):
        return (scores.masked_fill(hidden, -math.inf) * 2).softmax(-1)

    hidden = torch.tensor([[True, False], [False, False]])
    assert values_of(attend, torch.ones(2, 2), hidden).first_non_finite is None
    assert values_of(attend, torch.ones(2, 2), hidden | hidden[:, :1]).first_non_finite == "softmax"


def test_an_overflow_is_found_also_in_place():
    assert values_of(lambda x: (x * 99).exp().neg(), X).first_non_finite == "exp"

    def divide(x):
        y = x.clone()
        y[0].div_(0)
        return y.neg()

    values = values_of(divide, X)
    assert values[values.first_non_finite].shape == (8,)


def test_a_harmless_infinity_does_not_hide_a_later_fault():
    def both(x):
        return (x * 0).log().clamp(min=-1).sqrt().neg()

    first, *_, later = str(values_of(both, X)).partition("\n\n")[0].splitlines()
    assert "first infinity is in log" in first
    assert "NaN in sqrt" in later


def test_masks_of_two_dtypes_are_no_difference():
    def hide(x):
        return x.masked_fill(x > 1, torch.finfo(x.dtype).min)

    x = torch.arange(4.0)
    assert values_of(hide, x).compare(values_of(hide, x.half())).first_difference is None


def test_a_nan_from_outside_is_traced_to_its_argument_or_weight():
    model = Stack()
    trace = trace_of(model, X)
    assert trace.values(X * math.nan).first_non_finite == "x"
    model.layers[4].down.bias[0] = math.nan
    values = trace.values(X)
    assert values.first_non_finite == "layers_4_down_bias"
    assert "from outside the trace as layers.4.down.bias" in str(values)


def test_tensors_of_every_kind_have_a_row():
    def kinds(x):
        return x[:0], x > 0, torch.fft.fft(x).conj(), x.to(torch.float8_e4m3fn), x.to_sparse(), x.to(torch.uint16)

    values = values_of(kinds, X)
    assert all(kind in str(values) for kind in ("f32[0,8]", "bool[2,8]", "c64[2,8]", "u16[2,8]"))
    assert values.compare(values).first_difference is None


def test_two_runs_part_at_the_line_that_changed():
    model = Stack(layers=12)
    trace = trace_of(model, X)
    before = trace.values(X)
    assert "none differs" in str(before.compare(trace.values(X)))
    model.layers[3].up.bias += 1e-6
    model.layers[7].down.bias += 0.5
    comparison = before.compare(trace.values(X))
    assert "layers.3.up" in comparison.describe(comparison.first_difference)
    assert "layers.7.down" in comparison.describe(comparison.largest_jump)
    assert before.compare(trace.values(X), tolerance=1e-3).first_difference == comparison.largest_jump


def test_dtypes_are_compared_line_by_line():
    model, ids = tiny_llama(), tokens(1, 8)
    exact, rough = values_of(model, ids), values_of(copy.deepcopy(model).bfloat16(), ids)
    errors = exact.compare(rough).errors
    assert len(errors) > 0.95 * len(exact)
    assert 1e-3 < max(errors.values()) < 0.2


def test_a_backend_is_compared_with_the_recording():
    ids = tokens(1, 8)
    trace = trace_of(tiny_llama(), ids, backend="auto")
    recorded = trace.history()[0].values(ids)
    errors = recorded.compare(trace.values(ids)).errors
    assert list(recorded)[-1] in errors
    assert len(errors) > 10
    assert max(errors.values()) < 1e-4


def test_a_plot_has_a_bar_for_each_value_and_marks_the_nan():
    html = values_of(lambda x: (x - 2).log().sin(), X).to_html()
    assert re.findall(r'<rect class="tr-(\w)".*?<title>(\w+)', html) == [
        *zip("ccrr", ("x", "sub", "log", "sin"), strict=True)
    ]


def test_compare_wants_values():
    with pytest.raises(TypeError, match=r"trace.values"):
        values_of(torch.sin, X).compare({})

"""A profile puts the cost where it is, and leaves nothing changed."""

import pytest
import torch
from torch import nn

from tests.views.kit import Stack, trace_of

every_backend = pytest.mark.parametrize("backend", ["python", "auto"])


def test_time_goes_to_the_module_that_takes_it():
    model, x = nn.Sequential(nn.Linear(4, 768), nn.Linear(768, 768), nn.ReLU()), torch.ones(128, 4)
    profile = trace_of(model, x).profile(x)
    assert max(profile.by_module, key=lambda path: profile.by_module[path].seconds) == "1"
    assert list(profile.by_operation) == ["linear", "relu"]
    assert profile.by_operation["linear"].calls == 2
    assert sum(cost.seconds for cost in profile.by_operation.values()) == pytest.approx(profile.total.seconds)


def test_memory_counts_new_tensors_and_their_lifetimes():
    def chain(x):
        return x.view(-1).sin().cos().add_(1).exp()

    x = torch.ones(16, 16)
    profile = trace_of(chain, x).profile(x)
    allocated = {name: cost.allocated for name, cost in profile.by_operation.items()}
    assert allocated == {"view": 0, "sin": x.nbytes, "cos": x.nbytes, "add_": 0, "exp": x.nbytes}
    assert profile.peak == 2 * x.nbytes


@every_backend
def test_layers_are_summed_in_the_table_and_kept_apart_in_the_data(backend):
    x = torch.ones(2, 8)
    profile = trace_of(Stack(), x=x, backend=backend).profile(x=x)
    assert profile.by_module["layers"].calls == 6 * profile.by_module["layers.5"].calls
    assert "layers.*" in str(profile)
    assert "layers.5" not in str(profile)


@every_backend
def test_writes_and_draws_are_taken_back(backend):
    norm = nn.BatchNorm1d(3)

    def step(x, state):
        state["last"] = norm(x.mul_(1.5)) + torch.rand(3)

    x, state = torch.randn(4, 3), {"last": torch.zeros(4, 3)}
    trace = trace_of(step, x, state, backend=backend)
    for stage in (trace, trace.history()[0]):
        watched = [x, *norm.buffers()]
        before, last, random = [tensor.clone() for tensor in watched], state["last"], torch.get_rng_state()
        stage.profile(x, state)
        assert all(map(torch.equal, before, watched))
        assert state["last"] is last
        assert torch.equal(random, torch.get_rng_state())


def test_it_enters_the_grad_mode_of_the_trace():
    x = torch.ones(2, 8)
    trace = trace_of(Stack(), x)
    with torch.enable_grad():
        assert trace.profile(x).total.calls == len(trace.steps)
        assert torch.is_grad_enabled()


def test_arguments_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="does not fit"):
        trace_of(torch.sin, torch.ones(2)).profile(torch.ones(2).double())


def test_arguments_that_take_another_branch_are_refused_and_left_alone():
    trace = trace_of(lambda x: x.sin() if x.mul_(2).sum() > 0 else x, torch.ones(2))
    x = -torch.ones(2)
    with pytest.raises(ValueError, match=r"another path than this trace, at .*test_profile.py:\d+"):
        trace.profile(x)
    assert x.tolist() == [-1, -1]


def test_a_submodule_takes_its_inputs_by_position():
    x = torch.ones(2, 8)
    part = trace_of(Stack(), x).submodule("layers.0")
    assert part.profile(x).by_operation["linear"].calls == 2
    with pytest.raises(TypeError, match=r"profile\(x\)"):
        part.profile()


def test_a_trace_without_calls():
    x = torch.ones(2)
    assert "in 0 calls" in str(trace_of(lambda x: x, x).profile(x))

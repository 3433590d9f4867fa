"""`tracer.export` gives a program that is right wherever it runs, and says so where it does not."""

import copy
import dataclasses

import pytest
import torch
import transformers
from torch import nn

import tracer
from tests.cases.kit import cache_name, tiny_llama, tokens
from tests.replay import warm
from tests.views.kit import Stack
from tracer.views.deploy.flat import variables_in

X = torch.ones(2, 8)


def exported(target, *calls):
    """The program of the last of these calls."""
    fast = tracer.jit(target, backend="python")
    for args in calls:
        warm(fast, *copy.deepcopy(args))
    return tracer.export(fast, *calls[-1])


def rows(*counts):
    return [[torch.ones(count, 8)] for count in counts]


def test_sizes_that_varied_are_dynamic_and_the_file_loads(tmp_path):
    model, x = Stack(), torch.randn(9, 8)
    torch.export.save(exported(model, *rows(2, 3, 4)), tmp_path / "stack.pt2")
    program = torch.export.load(tmp_path / "stack.pt2")
    assert program.state_dict.keys() == model.state_dict().keys()
    assert program.graph_signature.user_inputs == ("x",)
    torch.testing.assert_close(program.module()(x), model(x))
    with pytest.raises((AssertionError, RuntimeError)):
        program.module()(torch.ones(9, 7))


def test_a_size_of_one_in_the_example_stays_dynamic():
    assert exported(lambda x: x.sum(0), *rows(2, 3, 1)).module()(torch.ones(5, 8))[0] == 5


def test_a_wrapper_that_was_never_called_is_traced_on_a_copy():
    x = X.clone()
    program = tracer.export(tracer.jit(lambda x, scale: x.mul_(scale) + 1), x, scale=2.0).module()
    assert torch.equal(x, X)
    assert torch.equal(program(x, scale=2.0), 2 * X + 1)
    with pytest.raises((AssertionError, RuntimeError)):
        program(x, scale=3.0)


@pytest.mark.parametrize(
    "condition",
    [
        lambda x: x.sum() > 0,
        lambda x: x.sum().item() > 0,
        lambda x: int(x[0, 0]) == 1,
        lambda x: x[0].tolist() == [1.0] * 8,
        lambda x: torch.equal(x[0], X[0]),
        lambda x: torch.allclose(x[0], X[0]),
        lambda x: len(x[x > 0]) > 0,
        lambda x: f"{x[0, 0]}" == "1.0",
        lambda x: len([*(x > 0).nonzero()]) == 16,
    ],
)
def test_a_check_on_values_is_asserted_at_run_time(condition):
    program = exported(lambda x: x + 1 if condition(x) else x - 1, [X]).module()
    assert torch.equal(program(X), X + 1)
    with pytest.raises(RuntimeError):
        program(-X)


def test_a_check_on_a_size_is_asserted_even_for_a_size_of_one():
    program = exported(lambda x: x + 1 if x.shape[0] > 1 else x - 1, *rows(2, 3, 4)).module()
    assert program(torch.ones(7, 8)).shape == (7, 8)
    with pytest.raises(RuntimeError, match=r"another path than the exported one, at test_export.py:\d+"):
        program(torch.ones(1, 8))


def test_the_path_is_the_one_that_this_call_takes():
    fast = tracer.jit(lambda x: x + 1 if x.sum() > 0 else x - 1)
    for x in (X, -X):
        warm(fast, x)
    assert torch.equal(tracer.export(fast, X).module()(X), X + 1)


def test_a_trace_is_exported_in_its_own_grad_mode():
    fast = tracer.jit(model := Stack())
    warm(fast, X)
    with torch.enable_grad():
        assert torch.equal(tracer.export(fast, X).module()(X), model(X))


def test_an_int_that_varied_is_an_input():
    program = exported(lambda x, start, step: x[start:] * step, *[(torch.arange(9), n, 4) for n in (2, 3, 5, 4)])
    assert program.module()(torch.arange(9), 6, 4).tolist() == [24, 28, 32]


def tiny_mistral():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=32, num_hidden_layers=2, sliding_window=64, **sizes)
    return transformers.MistralForCausalLM(config).eval()


@pytest.mark.parametrize("build", [tiny_llama, tiny_mistral])
def test_a_cache_goes_in_and_comes_out_as_a_list(build):
    model = build()
    fast, name = tracer.jit(model, backend="python"), cache_name(model)
    for length in (3, 4, 5, 6):
        warm(fast, tokens(1, length))
    cache = model(tokens(1, 3))[name]
    for _ in range(6):
        fast(tokens(1, 1), **{name: cache})
    prefill = tracer.export(fast, tokens(1, 6)).module()
    step = tracer.export(fast, tokens(1, 1), **{name: cache}).module()
    assert cache.get_seq_length() == 9
    ids = tokens(1, 16)
    output = prefill(ids[:, :13].clone())
    for place in range(13, 16):
        output = step(ids[:, place : place + 1].clone(), **{name: output[name]})
    expected = model(ids)
    torch.testing.assert_close(output["logits"], expected.logits[:, -1:])
    torch.testing.assert_close([item for item in output[name] if torch.is_tensor(item)], variables_in(expected[name]))


@dataclasses.dataclass
class Box:
    held: torch.Tensor


def test_what_a_program_would_get_wrong_is_refused():
    class Recurrent(nn.Module):
        hidden = X

        def forward(self, x):
            self.hidden = self.hidden + x
            return self.hidden

    def store(box):
        box.held = box.held + 1
        return box.held.sum()

    with pytest.raises(ValueError, match="hidden, which changes from call to call"):
        exported(Recurrent(), [X + 1], [X + 1])
    with pytest.raises(ValueError, match="stores new values in an argument"):
        exported(store, [Box(X)])
    with pytest.raises(ValueError, match=r"cannot follow the call at test_export.py:\d+: x\[x > 0\].split"):
        exported(lambda x: x[x > 0].split(3), [X])
    with pytest.raises(ValueError, match="passed twice"):
        exported(torch.add, [X, X])
    with pytest.raises(ValueError, match=r"args\[1\] is a dtype"):
        exported(torch.Tensor.to, [X, torch.half])
    with pytest.raises(ValueError, match="not replayed as one trace(?s:.*)print"):
        exported(lambda x: print(x.sum().item()) or x + 1, [X])


def test_the_model_keeps_its_own_attributes():
    class Noting(nn.Module):
        def forward(self, x):
            self.last = x + 1
            return x * 2

    model = Noting()
    assert torch.equal(exported(model, [X]).module()(X), 2 * X)
    assert type(model.last) is torch.Tensor

"""The default backend as a whole, through `tracer.jit`."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.autograd import forward_ad

import tracer
from tests.backends.kit import assert_like_eager, called, optimised
from tracer.trace import operators
from tracer.trace.ir import calls_in


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(128, 256), nn.Linear(256, 128)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


def test_activations_and_residuals_are_fused():
    fast = optimised(Block(), (torch.randn(2, 8, 128),))
    assert called(tracer.last_trace(fast)) == ["feed_forward"]
    assert "F.linear" in str(tracer.last_trace(fast).history()[0])


@pytest.mark.parametrize("product", [lambda x, w, b: torch.addmm(b, x, w), lambda x, w, b: x @ w])
def test_other_spellings_of_a_linear_layer(product):
    fast = optimised(product, (torch.randn(8, 128), torch.randn(128, 256), torch.randn(256)))
    assert called(tracer.last_trace(fast))[-1] == "linear"


def test_a_sum_that_broadcasts_or_changes_the_layout_is_not_fused():
    layer, x = nn.Linear(128, 256), torch.randn(8, 128)
    for other in (torch.randn(3, 8, 256), torch.randn(256, 8).t()):
        fast = optimised(lambda x, other: other + layer(x), (x, other))
        assert called(tracer.last_trace(fast)) == ["linear", "add"]


def test_weights_of_int8_are_read_as_they_are():
    weight, scale = torch.randint(-128, 128, (256, 128), dtype=torch.int8), torch.rand(256) / 100
    fast = optimised(lambda x: torch.mm(x, weight.t().to(x.dtype)) * scale, (torch.randn(3, 128),))
    assert called(tracer.last_trace(fast)) == ["t", "linear"]


def test_a_subclass_of_weights_passes_on_its_type():
    class Tagged(torch.Tensor):
        pass

    weight, x = torch.randn(128, 128).as_subclass(Tagged), torch.randn(3, 128)
    fast = tracer.jit(lambda x: F.linear(x, weight).relu())
    assert all(type(fast(x)) is Tagged for _ in range(6))


def test_edits_to_weights_show_in_the_next_call():
    model, x = Block(), torch.randn(8, 128)
    fast = optimised(model, (x,))
    for _ in range(20):
        model.up.weight.data.normal_(std=0.1)
        model.down.weight.data = torch.randn(128, 256) / 10
        assert_like_eager(fast(x), model(x))


def test_nothing_of_a_call_is_kept():
    fast, x = optimised(Block(), (torch.randn(8, 128),)), torch.randn(8, 128)
    references = [weakref.ref(x), weakref.ref(fast(x))]
    del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_run_time_sizes():
    model = Block()
    fast = optimised(model, *[(torch.randn(batch, batch + 4, 128),) for batch in (2, 3, 4)])
    for x in (torch.randn(7, 30, 128), torch.randn(9, 5, 128).transpose(0, 1), torch.randn(0, 3, 128)):
        assert_like_eager(fast(x), model(x))


@pytest.mark.parametrize("add", [lambda made, other: made + other, lambda made, other: other + made])
def test_a_fused_sum_of_run_time_sizes_may_broadcast_or_change_the_layout(add):
    layer = nn.Linear(128, 256)

    def function(x, other):
        return add(layer(x), other.cos())

    fast = optimised(function, *[(torch.randn(n, n + 5, 128), torch.randn(n, n + 5, 256)) for n in (2, 3, 4)])
    trace = tracer.last_trace(fast)
    assert called(trace)[-2:] == ["cos", "linear"]
    for other in (torch.randn(6, 7, 256), torch.randn(1, 7, 256), torch.randn(7, 6, 256).transpose(0, 1)):
        x = torch.randn(6, 7, 128)
        assert_like_eager(fast(x, other), function(x, other))


def test_deterministic_algorithms_keep_eagers_bits():
    torch.use_deterministic_algorithms(True)
    try:
        assert "linear" in called(tracer.last_trace(optimised(Block(), (torch.randn(5, 128),), tolerance=0)))
    finally:
        torch.use_deterministic_algorithms(False)


def test_autocast_keeps_its_own_kernels():
    with torch.autocast("cpu"):
        assert "linear" in called(tracer.last_trace(optimised(Block(), (torch.randn(5, 128),), tolerance=0)))


def test_other_devices_replay_plainly():
    fast = optimised(Block().to("meta"), (torch.empty(5, 128, device="meta"),))
    assert called(tracer.last_trace(fast)) == ["linear", "gelu", "linear", "add"]


def test_sparse_arguments_keep_their_kernel():
    weight = torch.randn(128, 256)
    assert called(tracer.last_trace(optimised(lambda x: x @ weight, (torch.eye(128).to_sparse(),)))) == ["matmul"]


def test_inference_mode():
    with torch.inference_mode():
        assert optimised(Block(), (torch.randn(8, 128),))(torch.randn(8, 128)).is_inference()


def test_attention_in_half_precision():
    def attend(query, mask):
        return F.scaled_dot_product_attention(query, query, query, attn_mask=mask, scale=0.1)

    query = torch.randn(2, 32, 4, 32).bfloat16().transpose(1, 2)
    fast = optimised(attend, (query, torch.rand(32, 32) > 0.3), tolerance=3e-2)
    assert called(tracer.last_trace(fast)) == ["attention"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_takes_four_kernels_a_layer(dtype):
    sizes = {"hidden_size": 256, "intermediate_size": 300, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config).to(dtype).eval()
    fast, prompt = tracer.jit(model), torch.randint(3, 100, (1, 9))
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    ours, eager = (run.generate(prompt, **options) for run in (fast, model))
    assert_like_eager(ours.logits, eager.logits, 1e-4 if dtype is torch.float32 else 3e-2)
    kernels = [call.target.__name__ for call in calls_in(tracer.last_trace(fast).steps) if operators.is_kernel(call)]
    assert kernels[:8] == ["linears", "cached_attention", "linear", "feed_forward"] * 2


def test_tangents_pass_through_a_warm_wrapper():
    model, x, tangent = Block(), torch.randn(8, 128), torch.randn(8, 128)
    run = tracer.last_trace(optimised(model, (x,))).function
    with forward_ad.dual_level():
        assert_like_eager(
            *(forward_ad.unpack_dual(one(forward_ad.make_dual(x, tangent))).tangent for one in (run, model))
        )


class Tied(nn.Module):
    """Has a weight stored by rows, one stored by columns, and a write to the result of a product."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(128, 256), nn.Parameter(torch.randn(256, 128) / 16)

    def forward(self, x):
        return (self.up(x).mul_(2).tanh() @ self.down).square().sum()


class TestGradients:
    @pytest.fixture(autouse=True)
    def with_gradients(self, kernels_for_any_size):
        with torch.enable_grad():
            yield

    def both(self, gradients, model):
        x = torch.randn(2, 6, 128, requires_grad=True)
        twin = copy.deepcopy(model)
        fast = optimised(model, (x,))
        assert "linear_with_gradients" in called(tracer.last_trace(fast))
        assert_like_eager(gradients(fast, x), gradients(twin, x), 1e-3)

    def test_first_order(self):
        self.both(lambda model, x: torch.autograd.grad(model(x), [x, *model.parameters()]), Tied())

    def test_second_order(self):
        def gradients(model, x):
            first = torch.autograd.grad(model(x), [x, *model.parameters()], create_graph=True)
            second = torch.autograd.grad(sum(part.square().mean() for part in first), [x, *model.parameters()])
            return [part.contiguous() for part in second]

        self.both(gradients, Tied())

    def test_batched(self):
        def gradients(model, x):
            return torch.autograd.grad(model(x), [x, model.down], torch.arange(3.0), is_grads_batched=True)[0]

        self.both(gradients, Tied())

    def test_an_input_that_eager_does_not_save_may_be_overwritten(self):
        def gradients(model, x):
            hidden = x * 1
            result = model(hidden)
            hidden.zero_()
            return torch.autograd.grad(result, x)

        self.both(gradients, Tied().requires_grad_(False))


@pytest.mark.parametrize("rows", [0, -1, slice(-2, None)])
def test_rows_that_nothing_reads_are_skipped(rows):
    block, norm, head = Block(), nn.LayerNorm(128), nn.Linear(128, 128)
    fast = optimised(lambda x: head(norm(block(x))[:, rows]), *[(torch.randn(2, n, 128),) for n in (5, 6, 7)])
    assert called(tracer.last_trace(fast))[-4:] == ["__getitem__", "feed_forward", "layer_norm", "linear"]


def test_rows_that_are_returned_keep_their_strides():
    block = Block()
    optimised(lambda x: block(x)[:, 0], (torch.randn(2, 5, 128),))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision_a_recorded_call_has_the_bits_of_its_hits(dtype):
    layers = [torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256), torch.nn.LayerNorm(256)]
    model = torch.nn.Sequential(*layers).to(dtype)

    def embed(x):
        hidden = model(x)
        return hidden, hidden[:1].expand(3, -1), hidden.argmax(-1), x

    fast, differs = tracer.jit(embed), False
    for rows in (20, 24):
        x = torch.randn(rows, 256, dtype=dtype)
        first, second = fast(x), fast(x)
        assert all(map(torch.equal, first, second)) and first[0]._version == 0
        differs |= not torch.equal(first[0], model(x))
    assert differs and tracer.stats(fast).traces == 2


@pytest.mark.parametrize("seed", range(4))
def test_a_recorded_call_in_half_precision_agrees_with_itself(seed):
    torch.manual_seed(seed)
    model, x = nn.Sequential(Block(), nn.LayerNorm(128)).half(), torch.randn(64, 128).half()

    def with_total(x):
        y = model(x).double()
        return y, y.sum().item()

    y, total = tracer.jit(with_total)(x)
    assert y.sum().item() == total
    y, distinct = tracer.jit(lambda x: (y := model(x), y.unique()))(x)
    assert torch.equal(y.unique(), distinct)


def test_a_result_that_is_both_operands_of_a_product_is_not_fused_away():
    layer = nn.Linear(128, 128)
    fast = optimised(lambda x: F.linear(hidden := layer(x).relu(), hidden), (torch.randn(128, 128),))
    assert called(tracer.last_trace(fast)) == ["linear", "linear"]

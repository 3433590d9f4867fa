"""Torch's own settings, modes and generators, outside the function and inside it."""

import contextlib

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.cases.kit import attempt, calls, data, mlp, phases, replays, replays_in_parts, sweep, with_grads


def under_each(call, *contexts, eager=()):
    """Warm `call()` with no context, and under each one made by `contexts`."""

    def run(make):
        with make():
            return call()

    yield from sweep(run, contextlib.nullcontext, *contexts, eager=eager)


def attention_and_its_kernel(attend):
    out = attend(data(1, 2, 3, 8, grad=True))
    return out, "Flash" in out.grad_fn.name()


@replays
def default_dtype_outside(jit):
    fast = jit(lambda x: (x + torch.ones(4), torch.arange(4) / 3, torch.get_default_dtype()))
    yield from phases(lambda: fast(data()), lambda: torch.set_default_dtype(torch.float64))


def default_dtype_inside(jit):
    def precise(x):
        torch.set_default_dtype(torch.float64)
        third = torch.ones(4) / 3
        torch.set_default_dtype(torch.float32)
        return x + third, torch.ones(4)

    fast = jit(precise)
    yield from sweep(lambda shift: (fast(data() + shift), torch.get_default_dtype()), 0, 1)


@replays
def default_device_outside(jit):
    fast, x = jit(lambda x: (x + 1, torch.ones(4))), data()
    yield from under_each(lambda: fast(x), lambda: torch.device("meta"))
    torch.set_default_device("meta")
    results = list(calls(lambda: fast(x)))
    torch.set_default_device(None)
    yield results


def default_device_inside(jit):
    def sketch(x):
        with torch.device("meta"):
            outline = torch.ones(x.shape)
        return outline, x + torch.ones(4)

    fast = jit(sketch)
    yield from sweep(lambda shift: fast(data() + shift), 0, 1)


@replays
def attention_backend_outside(jit):
    fast = jit(lambda q: nn.functional.scaled_dot_product_attention(q, q, q))
    yield from under_each(lambda: attention_and_its_kernel(fast), lambda: sdpa_kernel(SDPBackend.MATH))


@replays
def attention_backend_inside(jit):
    def attend(q, backend):
        with sdpa_kernel(backend):
            return nn.functional.scaled_dot_product_attention(q, q, q)

    fast = jit(attend)
    backends = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION
    yield from sweep(lambda backend: attention_and_its_kernel(lambda q: fast(q, backend)), *backends)


@replays
def autocast_switched_on_and_off_inside(jit):
    layer = nn.Linear(4, 4)

    def mixed(x):
        with torch.autocast("cpu", torch.bfloat16):
            low = layer(x)
        with torch.autocast("cpu", enabled=False):
            high = layer(x)
        return low, high, layer(x)

    fast = jit(mixed)
    yield from under_each(lambda: fast(data()), lambda: torch.autocast("cpu"))
    yield from phases(lambda: fast(data()), layer.weight.data.neg_)


@replays
def settings_read_in_python(jit):
    def describe(x):
        return x + 1, torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()

    fast = jit(describe)
    changes = lambda: torch.use_deterministic_algorithms(True), lambda: torch.set_float32_matmul_precision("high")
    yield from phases(lambda: fast(data()), *changes)


def grad_mode_left_changed(jit):
    def freeze(x):
        torch.set_grad_enabled(False)
        return x * 2

    fast = jit(freeze)

    def call():
        with torch.enable_grad():
            return fast(data(grad=True)), torch.is_grad_enabled()

    yield from calls(call, 5)


@replays
def function_mode_outside(jit):
    class Swap(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.sin else func)(*args, **kwargs or {})

    fast = jit(lambda x: torch.sin(x) + 1)
    yield from under_each(lambda: fast(data()), Swap, eager=[1])


@replays
def dispatch_mode_outside(jit):
    class Swap(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.ops.aten.tanh.default else func)(*args, **kwargs or {})

    fast = torch.no_grad()(jit(mlp()))
    yield from under_each(lambda: fast(data()), Swap, eager=[1])


def flops_counted_outside(jit):
    fast = torch.no_grad()(jit(nn.Linear(256, 256)))
    yield from calls(lambda: fast(data(32, 256)))
    for _ in range(4):
        with FlopCounterMode(display=False) as counter:
            fast(data(32, 256))
        yield counter.get_total_flops()


def forward_mode_gradients_outside(jit):
    fast = torch.no_grad()(jit(mlp()))
    yield from calls(lambda: fast(data()))
    with forward_ad.dual_level():
        yield from calls(lambda: tuple(forward_ad.unpack_dual(fast(forward_ad.make_dual(data(), data())))))


def vmap_and_grad_inside(jit):
    fast = jit(lambda x: torch.func.vmap(torch.func.grad(lambda row: row.sin().prod()))(x))
    yield from sweep(lambda shift: fast(data() + shift), 0, 1)


@replays
def inference_tensor_as_input(jit):
    fast = jit(lambda x: x.add_(1) * 2)

    def call(inference):
        with torch.inference_mode(inference):
            x = data()
        return attempt(fast, x), x.is_inference()

    yield from sweep(call, False, True)


@replays
def in_place_on_a_leaf_or_not(jit):
    fast = jit(lambda x: x.mul_(2))
    yield from sweep(lambda leaf: attempt(with_grads, fast, data(grad=True) if leaf else data(grad=True) * 1), 0, 1)


@replays
def generator_as_an_argument(jit):
    fast = jit(lambda x, source: x + torch.randn(4, generator=source))
    sources = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
    yield from sweep(lambda source: (fast(data(), source), source.get_state()), *sources)


@replays
def new_generator_on_each_call(jit):
    fast = jit(lambda x, source: x + torch.randn(4, generator=source))
    for seed in range(8):
        yield fast(data(), torch.Generator().manual_seed(seed))


def generator_seeded_inside(jit):
    kept = torch.Generator()

    def noisy(x):
        return (
            x + torch.rand(4, generator=torch.Generator().manual_seed(1)) + torch.rand(4, generator=kept.manual_seed(2))
        )

    fast = jit(noisy)
    yield from sweep(lambda shift: fast(data() + shift), 0, 1)


def branch_on_a_random_draw(jit):
    source = torch.Generator().manual_seed(0)

    def layer_drop(x):
        x = x + torch.rand(4, generator=source)
        return x if torch.rand(()) < 0.5 else x * torch.rand(4)

    fast = jit(layer_drop)
    yield from calls(lambda: fast(data()), 20)


@replays_in_parts
def sampling_from_distributions(jit):
    def act(logits):
        policy = torch.distributions.Categorical(logits=logits)
        action = policy.sample()
        return action, policy.log_prob(action), torch.distributions.Normal(logits, 1.0).rsample()

    fast = jit(act)
    yield from calls(lambda: fast(data()), 6)

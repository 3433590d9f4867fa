"""Gradients, ambient modes, the random stream and composition with other transforms."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn

from tests.cases.kit import attempt, calls, data, mlp, phases, replays, script, sweep, vary, with_grads


@replays
def gradients_as_inputs_and_weights_are_frozen(jit):
    model = mlp()
    fast = jit(model)
    yield from sweep(lambda grad: with_grads(fast, data(grad=grad), of=model.parameters()), False, True)
    yield from vary(lambda: with_grads(fast, data(), of=model.parameters()), model[0].weight, "requires_grad", False)


@replays
def several_forwards_before_one_backward(jit):
    model = mlp()
    fast = jit(model)

    def call(count):
        sum(fast(data() + index).square().sum() for index in range(count)).backward()
        return [parameter.grad for parameter in model.parameters()]

    yield from sweep(call, 1, 3)


@replays
def grad_modes_and_autocast_outside(jit):
    fast = jit(mlp())

    def call(mode):
        with mode():
            out = fast(data())
        return out, out.is_inference()

    modes = torch.no_grad, torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")
    yield from sweep(call, *modes, lambda: torch.autocast("cpu", torch.float16))


@replays
def grad_modes_inside(jit):
    def mixed(x):
        with torch.no_grad():
            frozen = x * 2
        with torch.enable_grad():
            live = x * 2
        with torch.inference_mode():
            inferred = x * 2
        return frozen, live, inferred, x * frozen

    fast = jit(mixed)

    def call(enabled):
        with torch.set_grad_enabled(enabled):
            out = fast(data(grad=True))
            return out, [part.is_inference() for part in out], torch.is_grad_enabled()

    yield from sweep(call, True, False)


def modes_restored_after_an_exception(jit):
    def lookup(x, index):
        with torch.no_grad(), torch.autocast("cpu"):
            return x.index_select(0, index)

    fast = jit(lookup)
    for row in (1, 1, 1, 9, 9, 1):
        yield attempt(fast, data(), torch.tensor([row])), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


@replays
def custom_function_with_its_own_backward(jit):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, strength):
            ctx.strength = strength
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return -ctx.strength * grad, None

    fast = jit(lambda x, strength: Reverse.apply(x * 3, strength) + 1)
    yield from sweep(lambda strength: with_grads(fast, data(grad=True), strength), 2, 5)


def tensor_hook_inside(jit):
    def clipped(x, limit):
        hidden = x * 3
        hidden.register_hook(lambda grad: grad.clamp(-limit, limit))
        return hidden + 1

    fast = jit(clipped)
    yield from sweep(lambda limit: with_grads(fast, data(grad=True), limit), 0.1, 2.0)


def retain_grad_inside(jit):
    def expose(x):
        hidden = x * 3
        hidden.retain_grad()
        return hidden, hidden.square().sum()

    fast = jit(expose)

    def call(shift):
        hidden, loss = fast(data(grad=True) + shift)
        loss.backward()
        return hidden.grad

    yield from sweep(call, 0, 1)


@replays
def dropout_random_stream(jit):
    def noisy(x):
        torch.rand(3)  # Unused, but it moves the stream.
        return nn.functional.dropout(x.abs(), 0.5) + torch.randn(4)

    fast = jit(noisy)
    yield from phases(lambda: (fast(data()), torch.rand(1)), lambda: torch.manual_seed(0))


def seeding_inside(jit):
    def seeded(x, seed):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            fixed = torch.rand(4)
        return x + fixed, torch.rand(4)

    fast = jit(seeded)
    yield from sweep(lambda seed: fast(data(), seed), 3, 4)


@replays
def double_backward(jit):
    fast = jit(mlp())

    def slope(x):
        return torch.autograd.grad(fast(x).sum(), x, create_graph=True)[0]

    yield from sweep(lambda rows: with_grads(slope, data(rows, 4, grad=True)), 2, 3)


def gradient_taken_inside(jit):
    fast = jit(lambda x, power: torch.autograd.grad((x**power).sum(), x, create_graph=True)[0])
    yield from sweep(lambda power: with_grads(fast, data(grad=True), power), 3, 4)


def vmap_grad_and_jvp_outside(jit):
    fast = jit(lambda row: (row.sin() * row.flip(0)).sum())
    yield from calls(lambda: fast(data(4)))
    yield from calls(lambda: torch.func.vmap(fast)(data(3, 4)))
    yield from calls(lambda: torch.func.grad(fast)(data(4)))
    yield from calls(lambda: torch.func.jvp(fast, (data(4),), (data(4),)))
    yield from calls(lambda: fast(data(4)))


@replays
def training_with_a_jitted_model(jit):
    model = mlp(nn.BatchNorm1d(4))
    fast, optimizer = jit(model), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step():
        optimizer.zero_grad()
        fast(data(6, 4)).square().mean().backward()
        optimizer.step()
        return dict(model.state_dict())

    yield from vary(step, optimizer.param_groups[0], "lr", 0.01)


@replays
def nested_jit(jit):
    layer = nn.LeakyReLU(0.1)
    inner = jit(layer)
    outer = jit(lambda x: inner(x) + inner(-x) * 2)
    yield from vary(lambda: (inner(data()), outer(data())), layer, "negative_slope", 0.5)


@replays
def threads_with_their_own_grad_mode(jit):
    fast, start = jit(mlp()), threading.Barrier(4)

    def work(x, enabled):
        start.wait()
        with torch.set_grad_enabled(enabled):
            return [fast(x + index) for index in range(10)]

    with ThreadPoolExecutor(4) as pool:
        yield from calls(lambda: list(pool.map(work, [data() for _ in range(4)], [True, False] * 2)))


def tensor_subclass_that_overrides_an_op(jit):
    class Swapped(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(torch.cos if func is torch.sin else func, types, args, kwargs)

    fast = jit(lambda x: torch.sin(x) + 1)
    yield from sweep(lambda kind: fast(data().as_subclass(kind)), torch.Tensor, Swapped)


def tensor_sharing_memory_with_numpy(jit):
    table = np.ones(4, dtype=np.float32)
    fast = jit(lambda x: x * torch.from_numpy(table) + torch.tensor(table))
    yield from phases(lambda: fast(data()), lambda: table.fill(3), lambda: table.fill(1))


@replays
def functions_that_hand_back_their_inputs(jit):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y, scale=2.0):
            return x, y * scale, "label"

        @staticmethod
        def backward(ctx, first, second, _):
            return -first, second

    class Straight(torch.autograd.Function):
        forward = staticmethod(lambda x, scale=2.0: (x * scale).round())
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(output.clone()))
        backward = staticmethod(lambda ctx, gradient: (gradient * ctx.saved_tensors[0], None))

    def layer(x):
        with torch.no_grad():
            other = x + 1
        same, scaled, label = Reverse.apply(x.sin(), other)
        return Straight.apply(same) * scaled * len(label)

    fast = jit(layer)
    yield from sweep(lambda rows: with_grads(fast, data(rows, 4, grad=True)), 2, 3, 4)


def order_of_hooks_where_a_check_follows_a_draw(jit):
    first, second, order = nn.Parameter(data(4)), nn.Parameter(data(4)), []
    first.register_hook(lambda _: order.append("first"))
    second.register_hook(lambda _: order.append("second"))

    def loss(x):
        noisy, plain = nn.functional.dropout(x) * first, x * second
        assert plain.isfinite().all()
        return (noisy + plain).sum()

    fast = jit(loss)
    yield from calls(lambda: (fast(data()).backward(), list(order)))


@replays
def script_function_that_sometimes_gives_its_argument_history(jit):
    scale = script("""
        def function(x, weight):
            if bool(x.sum() > 0):
                x.mul_(weight)
    """)
    weight, norm = nn.Parameter(data(128)), nn.LayerNorm(128).requires_grad_(False)

    @jit
    def fast(x):
        hidden = x * 1
        scale(hidden, weight)
        return norm(hidden) + weight

    yield from sweep(lambda shift: with_grads(fast, data(3, 128) + shift, of=[weight]), -1, 1)

"""Programs whose first part must not count twice when a check fails."""

import functools
import random
import sys
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cases.kit import attempt, calls, data, replays, sweep


def flip(x):
    return x if x.sum() > 0 else -x


def writes_to_an_argument_with_history(jit):
    weight = nn.Parameter(data(4))
    writes = (
        lambda h: h.relu_() * 2,
        lambda h: flip(h.sigmoid_()[0] - 0.5),
        lambda h: h * 2 + h.detach_(),
        lambda h: h.unsqueeze_(0) * 2,
    )
    for fast in map(jit, writes):
        for rows in (3, 3, 3, 3, 3, 4, 5):
            yield torch.autograd.grad(fast(data(rows, 4) * weight).sum(), weight)


@replays
def view_of_a_buffer_gains_history(jit):
    weight = nn.Parameter(data(4))
    fast = jit(lambda out, x: out.add_(x * weight) * 2)
    yield from sweep(
        lambda rows: torch.autograd.grad(fast(torch.zeros(9, 4)[:rows], data(rows, 4)).sum(), weight), 3, 4
    )


def write_to_a_sparse_tensor_before_a_branch(jit):
    fast, table = jit(lambda table, x: (table.mul_(2), flip(x))[1]), torch.eye(2).to_sparse()
    yield from calls(lambda: (fast(table, data()), table.to_dense()), 8)


@replays
def dropout_that_drew_nothing_when_recorded(jit):
    fast = jit(lambda x, p: F.dropout(x, p) * flip(x))
    for sign, p in [(1, 0.5), (1, 0.0), (1, 0.3), (-1, 0.3)] * 2:
        yield fast(torch.ones(8) * sign, p)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(8))
        self.register_buffer("overflows", torch.zeros(()))

    def forward(self, x, route):
        for expert in route.unique().tolist():
            x = x + self.experts[expert](x)
            if expert == 7:
                self.overflows.add_(1)
                x = F.dropout(x)
        return x


class CountingExperts(Experts):
    rare = 0

    def forward(self, x, route):
        if route.tolist().count(7):
            self.count()
        return super().forward(x, route)

    def count(self):
        self.rare += 1


def eager_submodule_with_an_effect_on_a_rare_path(jit):
    for experts in (Experts(), CountingExperts()):
        body = nn.Sequential(*(nn.Linear(4, 4) for _ in range(14)))
        fast = jit(lambda x, route: flip(experts(body(x), route) - x * 9) + getattr(experts, "rare", 0))  # noqa: B023
        for step in range(30):
            yield fast(data(), torch.randint(7 if step < 20 else 8, (5,))), experts.overflows


def custom_function_with_an_effect_on_a_rare_path(jit):
    counts = {"large": 0}

    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if x.max() > 2:
                counts["large"] += 1
            return x * 2

    fast = jit(lambda x: Counted.apply(x) * counts["large"])
    yield from sweep(lambda shift: (fast(data().tanh() + shift), counts), 0, 5)


def backward_uses_a_container_of_the_callers(jit):
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, log):
            ctx.log = log
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            ctx.log["norm"] = gradient.norm()
            return gradient, None

    given, made = jit(lambda x, log: (Probe.apply(x, log), log)), jit(lambda x, _: (Probe.apply(x, log := {}), log))
    for scale, fast in enumerate((given, made) * 4):
        out, log = fast(data(grad=True) * scale, {})
        out.square().sum().backward()
        yield log


def checkpointed_closure_rebound_afterwards(jit):
    def chain(x):
        for scale in (2.0, 3.0):
            x = checkpoint(lambda h: (h * scale).sin(), x, use_reentrant=False)  # noqa: B023
        return x.sum()

    fast = jit(chain)
    yield from calls(lambda: torch.autograd.grad(fast(x := data(grad=True)), x), 5)


@replays
def exact_type_of_a_number(jit):
    fast = jit(lambda x, scale: x * scale if type(scale) in (int, float) and scale != 1 else x)
    sized = jit(lambda x: x * 2 if type(x.size(0)) is int and x.size(0) > 3 else x)
    for step, scale in enumerate((2.0, 1.0, 1.0, 3.0, 3.0), 1):
        yield fast(data(), scale), sized(data(step))


@replays
def rank_and_sizes_that_follow_a_number(jit):
    flattened, joined = jit(lambda x, dim: x.flatten(dim).ndim), jit(lambda x, dim: torch.cat([x, x], dim).shape)
    yield from sweep(lambda dim: (flattened(data(2, 3, 4), dim), joined(data(2, 3, 4), torch.tensor(dim))), 0, 1, 2)


@replays
def contiguous_copies_nothing_at_size_one(jit):
    fast = jit(lambda x: (turned := x.t()).contiguous() is turned)
    for rows in (3, 4, 5, 1):
        yield fast(data(rows, 4))


@replays
def gradient_that_comes_to_need_a_gradient(jit):
    weight = nn.Parameter(data(4))
    fast = jit(lambda: (weight.grad * 0.1).exp() * 3 + 1)
    for step in range(8):
        (weight.grad,) = torch.autograd.grad((weight**3).sum(), weight, create_graph=step == 7)
        yield (out := fast())
    yield torch.autograd.grad(out.sum(), weight)


@replays
def chance_and_output_on_branches_not_taken(jit):
    def layer(x, training):
        if training and random.random() < np.random.rand():
            print("skipped", file=sys.stdout)
            return x
        with torch.profiler.record_function("layer"):
            return x * 2

    fast = jit(layer)
    yield from sweep(lambda training: fast(data(), training), False, True, eager=[1])
    noisy = jit(lambda x: x + np.random.rand() if x.size(0) > 3 else x)
    yield from sweep(lambda rows: noisy(data(rows)), 2, 3, 4, 5, eager=[2, 3])


@replays
def running_average_in_the_state(jit):
    meter = types.SimpleNamespace(total=0, count=0, mean=0)

    def update(x):
        meter.total += x.sum().item()
        meter.count += x.size(0)
        meter.mean = meter.total / meter.count
        return x / (1 - 0.9**meter.count)

    fast = jit(update)
    yield from calls(lambda: (fast(data()), meter.mean), 10)


@replays
def cache_of_tensors_with_a_few_keys(jit):
    positions = functools.cache(lambda rows: torch.arange(rows))
    fast = jit(lambda x: x + positions(x.size(0)))
    for rows in [1, 2, 3, 4] * 3:
        yield fast(data(rows))


@replays
def broadcast_shapes_of_run_time_sizes(jit):
    fast = jit(lambda x: x.expand(torch.broadcast_shapes(x.shape, (2, 1, 1))))
    for rows in (2, 3, 4, 5, 1):
        yield fast(data(rows, 4))


def check_that_moves_ahead_of_a_write_to_an_alias(jit):
    def step(first, second):
        noise = torch.rand(1) + (1 if first.sum() > 100 else 0)
        first.add_(5)
        return noise + 1 if second.sum() > 0 else noise - 1

    fast = jit(step)

    def call(is_shared):
        first = -data().abs()
        return fast(first, first[:] if is_shared else -data().abs())

    yield from sweep(call, False, True)


def error_after_a_draw_closes_a_generator(jit):
    state = types.SimpleNamespace(open=0)

    def batches(x):
        state.open += 1
        try:
            yield x
        finally:
            state.open -= 1

    def pick(x, index):
        for batch in batches(x):
            row = F.dropout(batch)[index]
        return row

    fast = jit(pick)
    yield from sweep(lambda row: (attempt(fast, data(), torch.tensor([row])), state), 0, 9)


def view_or_copy_gains_history(jit):
    weight = nn.Parameter(data(3))

    def bump(x):
        x = x * 1
        x.reshape(-1)[:3] += weight
        return x.requires_grad, x

    fast = jit(bump)
    for rows in (2, 3, 4, 5):
        yield fast(data(4, rows).T)
    yield fast(data(6, 4))


def write_to_an_array_through_as_tensor(jit):
    def count(counts, x):
        torch.as_tensor(counts).add_(1)
        return x * 2 if x.sum() > 0 else x * 3

    fast, counts = jit(count), torch.zeros(3).numpy()
    yield from sweep(lambda sign: (fast(counts, data().abs() * sign), counts.tolist()), 1, -1)


def weight_and_gradient_converted_before_a_branch(jit):
    def widen(weight, sign):
        weight.data = weight.data.double()
        weight.grad = weight.grad.double()
        return weight * 2 if weight.sum() * sign > 0 else weight * 3

    def call(sign):
        weight = torch.nn.Parameter(data().abs())
        weight.grad = data()
        return fast(weight, torch.tensor(sign)), weight.grad

    fast = jit(widen)
    yield from sweep(call, 1, -1)


def custom_function_that_only_marks_its_argument_dirty(jit):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.mark_dirty(x)
            return x

        @staticmethod
        def backward(context, gradient):
            return -gradient

    def reverse(x, sign):
        reversed_x = Reverse.apply(x)
        return reversed_x + 1 if sign > 0 else reversed_x * 1

    def gradient(sign):
        x = data(grad=True)
        return torch.autograd.grad(fast(x * 1, torch.tensor(sign)).square().sum(), x)

    fast = jit(reverse)
    yield from sweep(gradient, 1, -1)


def results_of_a_checkpoint_that_share_memory(jit):
    def with_first_column(x):
        doubled = x * 2
        return doubled, doubled[:, 0]

    def decide(x):
        whole, column = checkpoint(with_first_column, x, use_reentrant=False)
        noise = torch.rand(1)
        whole.sub_(10)
        return noise + 1 if column.sum() > 0 else noise - 1

    fast = jit(decide)
    yield from sweep(lambda shift: fast(data() + shift), 3, 30)

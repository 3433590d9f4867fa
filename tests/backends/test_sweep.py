"""The passes on generated programs and on torch's samples of its operators.

Values, strides, aliasing, writes, gradients and errors must be those of the recorded calls.
SWEEP_ALL=1 tries many more.
"""

import itertools
import os
import pprint
import random
import re

import pytest
import torch
import torch.nn.functional as F

import tracer
from tests.backends.kit import OPTIMISED_CALLS, assert_like_eager
from tests.operators.kit import map_leaves, tensors_in
from tests.snapshot import Raised

pytestmark = [pytest.mark.usefixtures("kernels_for_any_size"), pytest.mark.filterwarnings("ignore::UserWarning")]
EXHAUSTIVE = bool(os.environ.get("SWEEP_ALL"))
PROGRAMS = 400 if EXHAUSTIVE else 25
WIDTH = 8

# Each makes a tensor from `a`, which is most often the latest one, and `b`. They are written as source, so that a
# failure shows a program to read, and the recorder sees straight-line code.
MOVES = """
    a.view(a.shape); a.reshape(a.shape); a.expand(a.shape); a.contiguous(); a.float(); a.detach(); a.clone(); a[...]
    F.dropout(a, 0.5, False); a.transpose(0, 1); a[:, -1]; a[:, 1:]; a[:1]; a.view(-1, 8); a.flatten(0, 1)
    a + b; b + a; a * b; a * 2; 1 - a; -a; (a * a + 1).sqrt()
    a.relu(); F.gelu(a); F.silu(a); a.lerp(b, 0.25); a + bias
    a.add_(b); a.mul_(0.5); a.relu_(); F.silu(a, inplace=True); a.addcmul_(b, b, value=0.1)
    a.unsqueeze_(0); a.transpose_(0, 1)
    F.linear(a, weight, bias); F.linear(a, weight); a @ weight; F.linear(a, weight) + b; F.linear(a, weight).add_(b)
    torch.addmm(bias, a.view(-1, 8), weight).view(a.shape); F.linear(F.gelu(F.linear(a, weight)), other) + a
    F.linear(F.silu(F.linear(a, weight)) * F.linear(a, other), weight); F.layer_norm(a, (8,), bias, bias)
    bias * (a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 1e-6)); a + torch.arange(8.0) / 8
    torch.ones(a.shape)
    F.linear(a, weight).view(*a.shape[:2], 2, 4).transpose(1, 2)
    F.linear(a.transpose(1, 2).reshape(len(a), -1, 8), other)
    F.scaled_dot_product_attention(a, b, b)
    F.scaled_dot_product_attention(a, torch.cat([a, b], -2), torch.cat([b, a], -2))
    a * b + torch.cat((-a[..., 2:], a[..., :2]), -1) * b; F.conv2d(a, filters, padding=1); F.max_pool2d(a, 1)
"""
_MOVES = [move.strip() for line in MOVES.splitlines() for move in line.split(";") if move.strip()]


def operands(batch, length, gradients):
    torch.manual_seed(batch)
    shapes = (batch, length, WIDTH), (batch, 2, length, 4), (WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH,), (2, 2, 3, 3)
    return [(torch.randn(shape) / 2).requires_grad_(gradients and place > 1) for place, shape in enumerate(shapes)]


def compiled(lines, results):
    text = "\n    ".join(
        ["def program(v0, v1, weight, other, bias, filters):", *lines, f"return [{', '.join(results)}]"]
    )
    exec(text, namespace := {"torch": torch, "F": F})
    return namespace["program"], text


def generate(seed, gradients):
    """A program that runs at the first sizes, and may raise at others."""
    source, lines, names = random.Random(seed), [], ["v0", "v1"]
    while len(lines) < 10:
        first = names[-1] if source.random() < 0.7 else source.choice(names)
        line = f"a, b = {first}, {source.choice(names)}; v{len(names)} = {source.choice(_MOVES)}"
        line = f"with torch.no_grad(): {line}" if source.random() < 0.1 else line
        if not isinstance(outcome(compiled([*lines, line], names)[0], operands(2, 4, gradients)), Raised):
            lines.append(line)
            names.append(f"v{len(names)}")
    return compiled(lines, [names[-1], *source.sample(names, source.randint(0, 2))])


def outcome(function, args):
    """What a call gives and does, including the gradients, and what an edit of each result changes."""
    try:
        results = tensors_in(function(*args))
    except (RuntimeError, IndexError, ValueError) as error:
        return Raised(type(error).__name__, str(error))
    given = tensors_in(args)
    seen = [[result.detach().clone() for result in results], [result.requires_grad for result in results]]
    seen.append([[step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1] for x in results])
    seen.append([[one is other for other in (*results, *given)] for one in results])
    leaves = [tensor for tensor in given if tensor.requires_grad and tensor.is_leaf]
    try:
        if losses := [result.sin().sum().real for result in results if result.requires_grad]:
            gradients = torch.autograd.grad(sum(losses), leaves, allow_unused=True)
            seen.append([each if each is None else each + 0.0 for each in gradients])  # A sum of zeros has any sign.
    except RuntimeError as error:  # Its text may name a node of autograd's graph.
        seen.append("inplace" in str(error))
    for result in results:
        if result.is_floating_point() and 0 not in result.stride():
            result.data.neg_()
    return [*seen, [tensor.detach().clone() for tensor in (*results, *given)]]


def assert_passes_change_nothing(function, calls):
    fast, plain = tracer.jit(function), tracer.jit(function, backend="python")
    for make_args in calls:
        found = []
        for run in (fast, plain):
            args = make_args()
            torch.manual_seed(0)
            found.append(outcome(run, args))
        assert_like_eager(*found, 1e-3)
    return {stage.made_by for trace in tracer.traces(fast) for stage in trace.history()}


@pytest.mark.parametrize("gradients", [False, True], ids=["inference", "gradients"])
def test_generated_programs(gradients):
    sizes, passes = [(2, 4)] * OPTIMISED_CALLS + [(3, 5), (4, 6), (5, 7), (3, 9), (1, 4), (2, 1), (0, 3)], set()
    faults = []
    for seed in range(PROGRAMS):
        with torch.set_grad_enabled(gradients):
            program, text = generate(seed, gradients)
            calls = [lambda size=size: operands(*size, gradients) for size in sizes]
            try:
                passes |= assert_passes_change_nothing(program, calls)
            except AssertionError as error:
                faults.append(f"{text}\n{error}")
    assert not faults, "\n\n".join(faults)
    assert passes >= {"drop_no_ops", "use_kernels", "fuse_chains"}


def around(operator, kwargs):
    """An operator where each pass would take it up: unused, repeated, feeding a chain, and edited in place."""

    def program(*args):
        operator(*args, **kwargs)
        first, second, third = (operator(*args, **kwargs) for _ in range(3))
        if not isinstance(first, torch.Tensor) or not first.is_floating_point():
            return first, second
        return first * 2 + second, third.relu(), operator(*args, **kwargs).mul_(2), operator(*args, **kwargs)

    return program


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("gradients", [False, True], ids=["inference", "gradients"])
def test_torchs_samples(gradients):
    from torch.testing._internal.common_methods_invocations import op_db

    faults, passes = {}, set()
    for info in op_db[:: 1 if EXHAUSTIVE else 6]:
        if torch.float32 not in info.supported_dtypes("cpu") or re.search("empty|sparse|chalf|jiterator", info.name):
            continue
        samples = info.sample_inputs("cpu", torch.float32, requires_grad=gradients and info.supports_autograd)
        for sample in itertools.islice(samples, 0, 6, 3):

            def make_args(sample=sample):
                def copy(leaf):
                    return leaf.detach().clone().requires_grad_(leaf.requires_grad) if torch.is_tensor(leaf) else leaf

                return map_leaves(copy, (sample.input, *sample.args))

            try:
                with torch.set_grad_enabled(gradients):
                    passes |= assert_passes_change_nothing(
                        around(info.op, sample.kwargs), [make_args] * OPTIMISED_CALLS
                    )
            except AssertionError as error:
                faults[info.name] = str(error)[:200]
    assert not faults, pprint.pformat(faults)
    assert passes >= {"drop_unused", "fuse_chains"}

"""Torch's modes, writes that no schema declares, and what a pass must leave as it is."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

from tests.cases.kit import across, attempt, calls, data, phases, replays, with_grads


@replays
def batch_norm_operators_update_their_statistics_once(jit):
    def check(operator):
        mean, variance = torch.zeros(2), torch.ones(2)
        fast = jit(lambda x, mean, variance: operator(x, None, None, mean, variance, True, 0.1, 1e-5))
        yield from across(lambda n: (fast(data(n, 2), mean, variance), mean, variance), range(3, 9))

    yield from check(lambda *args: torch.ops.aten.batch_norm(*args, False))
    yield from check(lambda *args: torch.ops.aten.native_batch_norm.default(*args)[0])
    yield from check(lambda *args: torch.batch_norm(*args, False))


@replays
def inner_autocast_without_its_cache(jit):
    layer = nn.Linear(4, 4)

    def project(x):
        with torch.autocast("cpu", cache_enabled=False):
            return layer(x)

    def call():
        with torch.no_grad():
            layer.weight.add_(1)
        return fast(data())

    fast = jit(project)
    with torch.autocast("cpu", enabled=False):  # The cache of casts lives until the outermost block ends.
        yield from calls(call, 5)


@replays
def inference_mode_against_an_inference_tensor(jit):
    fast, normal = jit(lambda x: x * (2 if torch.is_inference_mode_enabled() else 3)), data()
    with torch.inference_mode():
        yield from calls(lambda: fast(normal))
        inference = data()
    with torch.no_grad():
        yield from calls(lambda: fast(inference))


@replays
def forward_mode_after_warming(jit):
    def check(model, *shape):
        fast = jit(model.eval())

        def tangent():
            with forward_ad.dual_level():
                dual = forward_ad.make_dual(data(*shape), data(*shape))
                return forward_ad.unpack_dual(fast(dual)).tangent

        with torch.no_grad():
            yield from calls(lambda: fast(data(*shape)), 8)
            yield from calls(tangent, eager=True)

    yield from check(nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)), 32, 256)
    yield from check(nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()), 2, 16, 32, 32)


@replays
def view_under_no_grad_stops_the_gradient(jit):
    encoder = nn.Linear(4, 4)

    def loss(x):
        z = encoder(x)
        with torch.no_grad():
            target = z.flatten(1).view(z.size(0), -1)
        return (z * target).mean()

    fast = jit(loss)
    yield from phases(lambda: with_grads(fast, data(), of=[encoder.bias]), lambda: encoder.bias.data.add_(1))


@replays
def rotary_embedding_keeps_its_strides(jit):
    cos, sin = data(2, 5, 8)

    def rotate(q):
        half = q.shape[-1] // 2
        return torch.cat((-q[..., half:], q[..., :half]), dim=-1) * sin + q * cos

    def call(shift):
        out = fast(data(2, 5, 3, 8).transpose(1, 2) + shift)
        return out, out.stride(), attempt(out.view, 6, 5, 8)

    fast = jit(rotate)
    yield from across(call, range(8))


def autocast_cache_that_the_call_clears(jit):
    layer = torch.nn.Linear(4, 4)

    def twice(x):
        first = layer(x)
        with torch.no_grad():
            layer.weight.neg_()
        torch.clear_autocast_cache()
        return first, layer(x)

    fast = jit(twice)
    for _ in range(5):
        with torch.autocast("cpu"):
            yield fast(data())


def attention_switch_that_is_set_as_it_was(jit):
    switches = torch.backends.cuda
    fast = jit(lambda x: (switches.enable_flash_sdp(True), x + 1))
    for rows, was_on in [(2, True)] * 4 + [(3, False)] + [(2, False)]:
        switches.enable_flash_sdp(was_on)
        yield fast(data(rows)), switches.flash_sdp_enabled()


def print_options_that_the_call_sets(jit):
    def describe(x, digits):
        torch.set_printoptions(precision=digits)
        return f"{x / 3}"

    fast = jit(describe)
    for digits in (2, 6) * 5 + (4,):
        yield fast(data(), digits)


@replays
def patch_beneath_an_operator_that_lasts_for_the_call(jit):
    attention, softmax = nn.MultiheadAttention(4, 2), F.softmax

    def sharpened(x):
        F.softmax = lambda scores, dim: softmax(scores * 10, dim)
        weights = attention(x, x, x)[1]
        F.softmax = softmax
        return weights

    fast = jit(sharpened)
    yield from phases(lambda: fast(data()), lambda: attention.in_proj_weight.data.mul_(2))


@replays
def patch_on_a_method_that_an_operator_calls(jit):
    fast, log, softmax = jit(lambda x: F.softmax(x, -1) + F.softmax(x, -1)), [], torch.Tensor.softmax

    def spy(x, *args):
        log.append(args)
        return softmax(x, *args)

    yield from phases(
        lambda: (fast(data()), len(log)),
        lambda: setattr(torch.Tensor, "softmax", spy),
        lambda: delattr(torch.Tensor, "softmax"),
    )

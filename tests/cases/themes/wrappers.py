"""The wrapper where a program treats it as the original."""

import copy
import pickle
import types

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from tests.cases.kit import SIZES, across, calls, data, phases, replays, replays_in_parts


def halved(self, x):
    return nn.Linear.forward(self, x) / 2


@replays
def copy_keeps_a_patched_forward(jit):
    fast = jit(nn.Linear(4, 3))
    yield from calls(lambda: fast(data()))
    fast.forward = types.MethodType(halved, fast)
    yield fast(data())
    yield copy.deepcopy(fast)(data())


def pickle_keeps_a_patched_forward(jit):
    fast = jit(nn.Linear(4, 3))
    yield from across(lambda n: fast(data(n, 4)), SIZES[:4])
    fast.forward = torch.neg
    yield pickle.loads(pickle.dumps(fast))(data())


@replays
def patched_wrapper_inside_an_outer_jit(jit):
    block = jit(nn.Linear(4, 4))
    inner = block.forward
    yield from calls(lambda: block(data()))
    fast = jit(nn.Sequential(block, nn.Tanh()))
    yield from phases(lambda: fast(data()), lambda: setattr(block, "forward", lambda x: -inner(x)))


@replays
def parametrization_added_and_removed_through_the_wrapper(jit):
    original = nn.Conv1d(3, 4, 3)
    fast = jit(original)

    def call():
        return fast(data(2, 3, 5)), original(data(2, 3, 5)), sorted(fast.state_dict())

    yield from phases(
        call, lambda: parametrizations.weight_norm(fast), lambda: parametrize.remove_parametrizations(fast, "weight")
    )


@replays
def lazy_layer_changes_its_class(jit):
    fast = jit(nn.LazyLinear(3))
    yield from across(lambda n: fast(data(n, 5)), SIZES)
    yield isinstance(fast, nn.LazyLinear), isinstance(fast, nn.Linear), fast.in_features


@replays_in_parts
def scheduler_built_on_a_jitted_step(jit):
    model = nn.Linear(4, 3)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    step = optimiser.step = jit(optimiser.step)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.9)

    def train():
        optimiser.zero_grad()
        model(data()).square().mean().backward()
        optimiser.step()
        schedule.step()
        return model.weight

    yield from calls(train, 12)
    yield from calls(lambda: (step(), model.weight))

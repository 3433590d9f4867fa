"""What the samples name. They were written by release 0.1.0, so nothing here may be renamed or moved."""

import dataclasses
import random
from collections import OrderedDict, defaultdict, deque, namedtuple

import torch
from torch import nn

import tracer

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    item: object
    label: object = None


class Scores(dict):
    pass


def softsign(x):
    return x / (1 + x.abs())


def jitter(x):
    return x + random.random()


@tracer.jit
def decorated(x):
    return x * 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)
        self.layer.weight.data.copy_(torch.arange(8.0).view(2, 4) / 8)
        self.layer.bias.data.fill_(0.5)

    def forward(self, x):
        out = self.layer(x)
        return {"out": out.tanh() if out.sum() > 0 else out}

    def embed(self, x):
        return self.layer(x).relu()


def trees():
    """Their specs are in `specs.pickle`. `Box` is registered as a dataclass, and `Scores` as a model output."""
    loop, scores = [1], Scores(best=1)
    loop.append(loop)
    scores.unit = "nats"
    return {
        "leaf": 1,
        "call": ((1, [2, 3]), {"mask": None, 4: 5}),
        "collections": [OrderedDict(b=1, a=2), defaultdict(list, k=3), deque([4], maxlen=2), Pair(5, 6)],
        "registered": [Box(1), scores],
        "loop": loop,
    }

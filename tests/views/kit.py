"""Small models and their traces."""

import torch
from torch import nn

import tracer

HOT_CALLS = 6  # Enough for the default backend to have run its passes.


class Block(nn.Module):
    def __init__(self, width=8, scale=0.5):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(width, 4 * width), nn.Linear(4 * width, width), scale

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x))) * self.scale


class Stack(nn.Module):
    def __init__(self, layers=6, width=8):
        super().__init__()
        self.layers = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def trace_of(target, *args, backend="python", **kwargs):
    fast = tracer.jit(target, backend=backend, strict=True)
    for _ in range(HOT_CALLS):
        fast(*args, **kwargs)
    return tracer.last_trace(fast)

"""A reason gives the difference alone, in the caller's names and at the caller's line."""

import logging
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tracer
from tests.replay import warm

X = torch.ones(2, 3)


def last_reasons(fast):
    return list(tracer.explain(fast).events)[-1].reasons


def reasons(function, first, second):
    fast = tracer.jit(function)
    warm(fast, *first)
    fast(*second)
    return last_reasons(fast)


def test_shared_tensors_name_both_places():
    first, second = SimpleNamespace(x=X, y=X), SimpleNamespace(x=X, y=X + 1)
    found = reasons(lambda batch: batch.x + batch.y, [first], [second])
    assert found == ("batch.y: was the same object as batch.x, is another one",)


def test_long_key_lists_give_only_the_key_that_differs():
    table = dict.fromkeys(map(str, range(40)), 1)
    found = reasons(lambda table: X * len([*table]), [table], [table | {"extra": 1}])
    assert found == ("table: now has 'extra'",)


def test_other_keywords():
    fast = tracer.jit(lambda x, **options: x + len(options))
    fast(X, a=1, b=2)
    fast(X, a=1, c=2)
    assert last_reasons(fast) == ("the call: now has 'c', and no longer has 'b'",)


def test_a_check_gives_its_expression_and_line():
    def choose(x):
        return x if x.sum() > 0 else -x

    fast = tracer.jit(choose)
    warm(fast, X)
    fast(-X)
    event = list(tracer.explain(fast).events)[-1]
    assert event.reasons == ("`x.sum() > 0`: was True, is False",)
    assert (event.site.file, event.site.line) == (__file__, choose.__code__.co_firstlineno + 1)


def test_only_the_parameter_that_changed_is_reported():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    fast = tracer.jit(model)
    warm(fast, X)
    model[0].weight.data.add_(1)
    model[1].bias.requires_grad_(False)
    fast(X)
    assert last_reasons(fast) == ("model.1.bias: was f32[3] Parameter requiring grad, is f32[3] Parameter",)


@pytest.mark.parametrize(
    ("effect", "named"),
    [
        (lambda x: logging.Logger("serve", logging.INFO).info("x"), "logging.Logger"),
        (lambda x: threading.Event().set(), "threading.Event"),
        (lambda x: x.sum().backward(), "backward"),
        (lambda x: x.register_hook(abs), "x.register_hook"),
        (lambda x: torch.func.grad(torch.sum)(x), "torch.func.grad"),
        (lambda x: torch.manual_seed(0), "torch.manual_seed"),
        (lambda x: x.detach().numpy(), "numpy"),
    ],
)
def test_a_cause_names_the_users_line_and_no_private_function(effect, named):
    fast = tracer.jit(effect)
    warm(fast, X.clone().requires_grad_())
    event = list(tracer.explain(fast).events)[-1]
    (cause,) = event.reasons
    assert event.site.file == __file__
    assert named in cause and "._" not in cause and " _" not in cause


def test_the_log_variable_prints_each_reason():
    program = "import torch, tracer; f = tracer.jit(lambda x: x + 1); f(torch.ones(2)); f(torch.ones(3))"
    ran = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"TRACER_LOG": "1"}, capture_output=True, text=True
    )
    assert "tracer: retraced anonymous\n  x: was f32[2], is f32[3]" in ran.stderr

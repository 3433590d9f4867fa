"""Calls that cannot be replayed whole: they equal eager, printed text included, and most of them replays."""

import contextlib
import io
import logging
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
import transformers

import tracer
from tests.cases.kit import mlp
from tests.snapshot import assert_same

STEPS = 14
CONFIG = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 8, "num_attention_heads": 2}


def bert(cls=transformers.BertModel):
    return cls(transformers.BertConfig(**CONFIG, intermediate_size=64)).eval()


def around(between):
    """A program that runs `between` on the hidden states of a model, and a head on what it gives."""

    def build():
        model, head = bert(), torch.nn.Linear(32, 2)
        return lambda ids: head(between(model(ids)[0]))

    return build


def print_in_a_hook():
    model = bert()
    model.encoder.layer[3].register_forward_hook(lambda module, args, out: print(f"mean {out[0].abs().mean():.2f}"))
    return model


def hook_marked_with(mark):
    model = bert()
    model.encoder.layer[4].register_forward_pre_hook(mark(lambda module, args: print(len(args[0][0]))))
    return model


def log_and_clock():
    model, log = bert(), logging.Logger("serve")
    log.addHandler(logging.StreamHandler(sys.stdout))

    def serve(ids):
        start = time.perf_counter()
        out = model(ids).pooler_output
        log.warning("%d rows, in order: %s", len(out), time.perf_counter() >= start)
        return out

    return serve


def lock():
    model, busy = bert(), threading.Lock()

    def serve(ids):
        with busy:
            return model(ids)[0]

    return serve


def training_step():
    model = bert(transformers.BertForSequenceClassification).train()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.9)

    def train(ids):
        optimiser.zero_grad()
        loss = model(ids, labels=torch.tensor([0, 1])).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        return loss.detach()

    return train


def generate():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG, intermediate_size=64)).eval()
    model.generation_config.update(min_new_tokens=4, max_new_tokens=4, do_sample=False, pad_token_id=0)
    return model.generate


def tensor_hook(hidden):
    hidden.register_hook(torch.neg)
    return hidden


PROGRAMS = {
    "print in a hook": print_in_a_hook,
    "torch.compiler.disable": lambda: hook_marked_with(torch.compiler.disable),
    "tracer.eager": lambda: hook_marked_with(tracer.eager),
    "log and clock": log_and_clock,
    "lock": lock,
    "training step": training_step,
    "generate": generate,
    "numpy round trip": around(lambda hidden: torch.from_numpy(np.tanh(hidden.detach().numpy()))),
    "python's random": around(lambda hidden: hidden * random.random()),
    "tensor hook": around(tensor_hook),
    "autograd.grad": around(lambda hidden: torch.autograd.grad(hidden.sin().sum(), hidden)[0]),
    "vmap": around(lambda hidden: torch.func.vmap(torch.sin)(hidden)),
    "func.grad": around(lambda hidden: torch.func.grad(lambda h: h.sin().sum())(hidden)),
}


def observe(build, jit):
    """Each step's result, what was printed, and how many `forward` methods the last step ran."""
    torch.manual_seed(0)
    random.seed(0)
    forwards = []

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_name == "forward":
            forwards.append(frame.f_code)

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        fast = jit(build())
        results = [fast(torch.randint(1, 64, (2, 5 + step))) for step in range(STEPS)]
        sys.setprofile(count)
        try:
            results.append(fast(torch.randint(1, 64, (2, 5 + STEPS))))
        finally:
            sys.setprofile(None)
    return results, printed.getvalue(), len(forwards)


@pytest.mark.parametrize("build", PROGRAMS.values(), ids=PROGRAMS)
def test_equals_eager_and_mostly_replays(build):
    expected, expected_text, eager_forwards = observe(build, lambda target: target)
    results, text, forwards = observe(build, tracer.jit)
    assert_same(results, expected, rtol=1e-3, atol=1e-4)
    assert text == expected_text
    assert forwards <= eager_forwards / 4


def test_eager_function_runs_once_a_call_and_in_its_place():
    first, second, order = mlp(), mlp(), []
    middle = tracer.eager(lambda x: order.append("middle") or x * len(order))

    def program(x):
        order.append("before")
        out = second(middle(first(x)))
        order.append("after")
        return out

    fast, x = tracer.jit(program), torch.ones(2, 4)
    for step in range(8):
        torch.testing.assert_close(fast(x), second(first(x) * (3 * step + 2)))
    assert order == ["before", "middle", "after"] * 8
    stats = tracer.stats(fast)
    assert 0 < stats.partial <= stats.misses


def test_explain_names_the_line_that_split_the_call():
    model = mlp()

    def program(x):
        print(end="")
        return model(x)

    fast = tracer.jit(program)
    for _ in range(6):
        fast(torch.ones(2, 4))
    assert f"test_split.py:{program.__code__.co_firstlineno + 1}" in str(tracer.explain(fast))
    assert "linear" in str(tracer.last_trace(fast))


def test_strict_refuses_to_split():
    model = mlp()
    fast = tracer.jit(lambda x: model(x) * random.random(), strict=True)
    with pytest.raises(tracer.NotReplayableError):
        fast(torch.ones(2, 4))

"""What a call does besides returning: writes, aliases, exceptions and the world outside torch."""

import random
import re
import time
import warnings
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from transformers import DynamicCache

from tests.cases.kit import attempt, cache_name, calls, data, mlp, phases, replays, sweep, tiny_llama, tokens


@replays
def in_place_on_inputs(jit):
    def update(x, out, step):
        x[0] += step
        x.clone().zero_()
        return torch.mul(x, 2, out=out)

    fast, x, out = jit(update), data(), torch.empty(2, 4)
    yield from sweep(lambda step: (fast(x, out, step), x, out), 1, 2)


@replays
def in_place_change_of_shape(jit):
    fast = jit(lambda x: x.t_().unsqueeze_(0) * 2)

    def call(shape):
        x = data(*shape)
        return fast(x), x, x.stride()

    yield from sweep(call, (2, 4), (3, 3))


@replays
def buffer_rebound_in_forward(jit):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return x - self.mean

    model = Average()
    fast = jit(model)
    yield from phases(lambda: (model.mean, fast(data()), model.mean), lambda: model.mean.zero_())


@replays
def argument_list_and_dict_edited(jit):
    def record(x, history, table):
        history.append(x * 2)
        table["new"] = table.pop("old") + len(history)
        return x + 1

    fast = jit(record)

    def call(length):
        history, table = [data() for _ in range(length)], {"old": data(), "kept": 1}
        return fast(data(), history, table), history, table

    yield from sweep(call, 0, 2)


def hook_that_collects_activations(jit):
    model, seen = mlp(), []
    model[1].register_forward_hook(lambda module, args, out: seen.append(out.detach()))
    fast = jit(model)
    yield from phases(lambda: (fast(data()), seen), seen.clear)


def counters(jit):
    global CALLS
    CALLS = total = 0

    class Warmup(nn.Module):
        steps = 0

        def forward(self, x):
            global CALLS
            nonlocal total
            self.steps, CALLS, total = self.steps + 1, CALLS + 1, total + 2
            return x * min(self.steps, 5)

    model = Warmup()
    fast = jit(model)
    yield from phases(lambda: (fast(data()), model.steps, CALLS, total), lambda: None, lambda: delattr(model, "steps"))


@replays
def dynamic_cache_decode_steps(jit):
    model = tiny_llama().requires_grad_(False)
    fast = jit(model)

    def decode(prompt_length):
        cache, ids, seen = DynamicCache(config=model.config), tokens(1, prompt_length), []
        for _ in range(3):
            out = fast(input_ids=ids, use_cache=True, **{cache_name(model): cache})
            ids = out.logits[:, -1:].argmax(-1)
            seen.append((out.logits, out[cache_name(model)] is cache, cache.get_seq_length()))
        return seen, [(layer.keys, layer.values) for layer in cache.layers]

    yield from sweep(decode, 3, 4)


@replays
def returned_aliases(jit):
    def split(x, row):
        fresh = x * 1
        return x, x[row], x.detach(), x.contiguous(), fresh, fresh, fresh[row], x.clone()

    fast = jit(split)

    def call(row):
        x = data()
        out = fast(x, row)
        x.add_(10)
        out[4].add_(100)
        return x, out

    yield from sweep(call, 0, 1)


@replays
def write_to_a_tensor_made_from_a_literal(jit):
    fast = jit(lambda x: torch.tensor([1.0, 2.0]).add_(x) * 2)
    yield from sweep(lambda shift: fast(data(2) + shift), 0, 1)


@replays
def write_then_a_branch_that_flips(jit):
    def spend(budget, x):
        budget.sub_(1)
        return x * 2 if budget > 0 else x - 1

    fast, budget = jit(spend), torch.tensor(5.0)
    for _ in range(2):
        yield from calls(lambda: (fast(budget, data()), budget), 7)
        budget.fill_(5)


def python_exception_midway(jit):
    def guarded(x, log):
        x.add_(1)
        log.append("started")
        if x.sum() > 100:
            raise ValueError("too large")
        log.append("finished")
        return x.mul_(2)

    fast = jit(guarded)

    def call(shift):
        x, log = data() + shift, []
        return attempt(fast, x, log), x, log

    yield from sweep(call, 0, 50)


def failing_op_midway(jit):
    log = SimpleNamespace(stage=None)

    def lookup(table, index):
        table.add_(1)
        log.stage = "started"
        row = table.index_select(0, index)
        log.stage = "finished"
        return row + table.mul_(2)

    fast, table = jit(lookup), data()
    yield from sweep(lambda row: (attempt(fast, table, torch.tensor([row])), table, log), 1, 9)


def warning_on_every_call(jit):
    def old(x):
        warnings.warn("this layer is going away", FutureWarning, stacklevel=1)
        return x + 1

    fast = jit(old)

    def call(action):
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings(action, "this layer")
            return attempt(fast, data()), [str(w.message) for w in caught]

    yield from sweep(call, "always", "error")


def python_random_number(jit):
    fast = jit(lambda x: x * random.random())
    yield from phases(lambda: fast(data()), lambda: random.seed(0))


def clock(jit):
    fast = jit(lambda x: (x + 1, time.perf_counter()))

    def call():
        before = time.perf_counter()
        out, now = fast(data())
        return out, before <= now <= time.perf_counter()

    yield from calls(call, 6)


def numpy_round_trip(jit):
    def through(x):
        x.numpy()[0] *= 2
        return torch.from_numpy(np.sort(x.numpy(), axis=None)) + 1

    fast = jit(through)
    yield from sweep(lambda x: (fast(x), x), data(), data() + 1)


def generators_in_and_out(jit):
    def multiples(x, factors):
        for _ in range(2):
            yield x * next(factors)

    fast, factors = jit(multiples), iter(range(100))
    yield from calls(lambda: list(fast(data(), factors)), 5)
    take = jit(lambda x, factors: x * next(factors))
    yield from calls(lambda: take(data(), factors), 5)


@replays
def log_that_only_grows(jit):
    class Logged(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = []

        def forward(self, x):
            self.norms.append(x.norm())
            sums.extend(x.sum(1))
            return x * 2

    model, sums = Logged(), []
    fast = jit(model)
    yield from calls(lambda: (fast(data()), model.norms, sums), 8)


def log_that_is_also_read(jit):
    holder = nn.Module()

    def through_a_helper(x):
        holder.seen.append(x)
        return count(holder) * x

    def by_its_name(x):
        holder.seen.append(x)
        return len(getattr(holder, "SEEN".lower())) * x

    def under_another_name(x):
        holder.seen.append(x)
        return len(same) * x

    def among_all_attributes(x):
        holder.seen.append(x)
        return sum(len(value) for value in vars(holder).values() if type(value) is list) * x

    def count(owner):
        return len(owner.seen)

    for function in (through_a_helper, by_its_name, under_another_name, among_all_attributes):
        same = holder.seen = []
        fast = jit(function)
        yield from calls(lambda: fast(data()), 5)  # noqa: B023


@replays
def index_overwritten_before_a_branch(jit):
    counts = torch.zeros(4)

    def count(x):
        place = x[0].argmax(0, keepdim=True)
        counts[place] += 1
        place.zero_()
        return x if x.sum() > 0 else -x

    fast = jit(count)
    yield from calls(lambda: (fast(data()), counts), 16)


def list_that_holds_itself_stored_in_the_state(jit):
    state = SimpleNamespace(last=None)

    def remember(x):
        state.last = [x + 1]
        state.last.append(state.last)
        return x * 2

    fast = jit(remember)
    yield from sweep(lambda shift: (fast(data() + shift), state.last[0], state.last[1] is state.last), 0, 1)


def where_and_how_often(action, call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        yield from calls(call)
    yield [(warning.filename, warning.lineno) for warning in caught]


@replays
def warning_of_torch_names_the_line(jit):
    def copy(x):
        torch.tensor(x)
        return torch.tensor(x) * 2

    for action in ("default", "always", "ignore"):
        fast = jit(copy)
        yield from where_and_how_often(action, lambda fast=fast: fast(data()))
    yield from where_and_how_often("error", lambda: attempt(fast, data()))


def warning_of_numpy_names_the_line(jit):
    fast = jit(lambda x: x * float(np.array([2j]).astype(float)[0] + 1))
    yield from where_and_how_often("always", lambda: fast(data()))


@replays
def grad_mode_put_back_in_a_finally_block(jit):
    total = torch.zeros(2, 4)

    def step(x):
        before = torch.is_grad_enabled()
        try:
            torch.set_grad_enabled(False)
            return total.add_(x).sin()
        finally:
            torch.set_grad_enabled(before)

    fast = jit(step)
    yield from calls(lambda: fast(data()))


def warning_of_a_pure_function(jit):
    fast = jit(lambda x: (x + 1, re.sub("a", "b", "aa", 1)))  # noqa: B034
    yield from where_and_how_often("always", lambda: fast(data()))
    yield from where_and_how_often("error", lambda: attempt(fast, data()))

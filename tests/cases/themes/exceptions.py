"""Exceptions as a way out of a read of data, and rare branches in code that does not replay."""

import contextlib
import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from tests.cases.kit import attempt, data, mlp, replays, replays_in_parts, sweep


def division_by_a_count_of_zero(jit):
    def precision(logits, target):
        predicted = logits > 0
        right, wrong = (predicted & target).sum().item(), (predicted & ~target).sum().item()
        try:
            return right / (right + wrong)
        except ZeroDivisionError:
            return 0.0

    fast = jit(precision)
    for step in range(20):
        yield fast(data(32) - (100 if step == 10 else 0), data(32) > 0)


def rounding_a_nan(jit):
    def rounded(x):
        try:
            return round(x.mean().item())
        except ValueError:
            return -1

    fast = jit(rounded)
    for value in (1.0, 2.0, 3.0, 4.0, math.nan, 5.0, 6.0, 7.0):
        yield fast(torch.tensor([value]))


def bad_probability_for_a_dropout_that_is_off(jit):
    fast = jit(lambda x, p: F.dropout(x, p, False) + 1)
    for p in (0.1, 0.0, 0.2, 0.0, 0.3, 1.0, 0.0, 0.5, 1.5, 0.1):
        yield attempt(fast, data(), p)


def rare_print_in_a_custom_function_before_a_raise(jit):
    class Watch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if x.isnan().any():
                print("NaN found")
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad

    def checked(x):
        y = Watch.apply(x)
        if not y.isfinite().all():
            raise ValueError("diverged")
        return y

    fast = jit(checked)
    for value in (1.0, 1.0, 1.0, 1.0, 1.0, math.nan):
        yield attempt(fast, torch.full((3,), value, requires_grad=True))


class Experts(nn.Module):
    """Routes rows by their values, and calls `on_overflow` for a large input."""

    def __init__(self, on_overflow):
        super().__init__()
        self.experts, self.on_overflow = nn.ModuleList(nn.Linear(4, 4) for _ in range(6)), on_overflow

    def forward(self, x):
        out, routes = torch.zeros_like(x), x[:, 0].mul(100).long() % 6
        for route in routes.unique().tolist():
            out[routes == route] = self.experts[route](x[routes == route])
        if x.max() > 50:
            self.on_overflow()
        return out


def with_rare_overflows(jit, on_overflow, finish):
    experts, head = Experts(on_overflow), nn.Sequential(*(mlp() for _ in range(14)))
    fast = jit(lambda x: finish(head(experts(x)), x))
    with torch.no_grad():
        for step in range(40):
            yield fast(data(3, 4) + (100 if step in (30, 35) else 0))


@replays_in_parts
def rare_branch_of_a_router_writes_what_is_read_later(jit):
    config = SimpleNamespace(scale=1.0)

    def halve():
        config.scale /= 2

    yield from with_rare_overflows(jit, halve, lambda out, x: out * config.scale)


@replays_in_parts
def rare_branch_of_a_router_before_a_branch_on_data(jit):
    overflows = []
    yield from with_rare_overflows(jit, lambda: overflows.append(1), lambda out, x: out * 2 if x.max() > 50 else out)
    yield overflows


@replays
def edit_that_raises_and_is_caught(jit):
    pool, log, table = [], [], {}

    def take(x):
        log.append(len(x))
        with contextlib.suppress(TypeError):
            table[[1]] = x
        try:
            return pool.pop()
        except IndexError:
            return x * 2

    fast = jit(take)
    yield from sweep(lambda rows: (fast(data(rows)), log), 2, 3)


def error_after_a_draw_in_a_functional_call(jit):
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 4), torch.nn.Unflatten(0, (2, -1)))
    weight = model[1].weight
    fast = jit(lambda x, other: torch.func.functional_call(model, {"1.weight": other}, x))
    for rows in (2, 4, 6, 8, 4, 3, 4):
        yield attempt(fast, data(rows, 4), data(4, 4)), model[1].weight is weight


def finally_block_that_looks_at_the_progress(jit):
    failures = []

    def report(done):
        if not done:
            failures.append("unfinished")

    def halve(x):
        done = []
        try:
            done.append(torch.nn.functional.dropout(x).view(2, -1, 4))
        finally:
            report(done)
        return done

    fast = jit(halve)
    for rows in (2, 4, 6, 8, 4, 3, 4):
        yield attempt(fast, data(rows, 4)), failures


def error_that_a_checkpoint_handles(jit):
    def factor(x):
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return x[0]

    fast = jit(lambda x: torch.utils.checkpoint.checkpoint(factor, x, use_reentrant=False).ndim)
    yield from sweep(fast, torch.eye(2), -torch.eye(2))


def edit_that_raises_half_way(jit):
    members = set()

    def collect(x):
        with contextlib.suppress(TypeError):
            members.update([len(x), []])
        return x + 1

    fast = jit(collect)
    yield from sweep(lambda rows: (members.clear(), fast(data(rows)), members), 2, 3)


class Transaction:
    def __init__(self, log):
        self.log, self.is_done = log, False

    def close(self):
        if not self.is_done:
            self.log.append("rolled back")


def finally_block_whose_helper_decides(jit):
    log = []

    def halve(x):
        transaction = Transaction(log)
        try:
            halves = F.dropout(x).view(2, -1, 4)
            transaction.is_done = True
        finally:
            transaction.close()
        return halves

    fast = jit(halve)
    for rows in (2, 4, 6, 8, 4, 3, 4):
        yield attempt(fast, data(rows, 4)), log


def finally_block_that_deletes_what_may_be_unbound(jit):
    def halve(x):
        try:
            halves = F.dropout(x).view(2, -1, 4)
            return halves.sum()
        finally:
            del halves

    fast = jit(halve)
    for rows in (2, 4, 6, 8, 4, 3, 4):
        yield attempt(fast, data(rows, 4))


def finally_reads_what_an_inner_function_assigned(jit):
    failures = []

    def report(is_done):
        if not is_done:
            failures.append(1)

    def guarded(x, ids):
        is_done = False

        def work():
            nonlocal is_done
            result = torch.dropout(x, 0.5, True)[ids]
            is_done = True
            return result

        try:
            return work()
        finally:
            report(is_done)

    fast = jit(guarded)
    yield from sweep(lambda at: (attempt(fast, data(), torch.tensor([at])), len(failures)), 0, 7)


def finally_drains_an_iterator(jit):
    left = []

    def gather(x, indices):
        waiting = iter(indices)
        try:
            return [torch.dropout(x, 0.5, True)[ids] for ids in waiting]
        finally:
            left.extend(waiting)

    fast = jit(gather)
    yield from sweep(lambda at: (attempt(fast, data(), [torch.tensor([at]), torch.tensor([1])]), len(left)), 0, 7)

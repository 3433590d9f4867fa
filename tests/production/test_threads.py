"""One wrapper, many threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import tracer
from tests.replay import replaying, warm
from tracer.frontend.wrappers import jit_of
from tracer.guards.state import BulkCheck

THREADS = 8


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def on_every_thread(work):
    start = threading.Barrier(THREADS)

    def run(index):
        start.wait(60)
        work(index)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(run, range(THREADS)))


def test_mixed_shapes_and_grad_modes_while_recording(model):
    fast, modes = tracer.jit(model), [torch.enable_grad, torch.no_grad, torch.inference_mode]

    def work(index):
        for step in range(40):
            with modes[(index + step) % 3]():
                x = torch.randn(2 + (index * step) % 7, 4)
                actual, expected = fast(x), model(x)
                assert_close(actual, expected)
                assert (actual.requires_grad, actual.is_inference()) == (
                    expected.requires_grad,
                    expected.is_inference(),
                )
                if expected.requires_grad:
                    assert_close(*(torch.autograd.grad(out.sum(), model[0].weight) for out in (actual, expected)))

    on_every_thread(work)
    stats = tracer.stats(fast)
    assert stats.calls == stats.hits + stats.misses == THREADS * 40
    assert stats.hits > 0


def test_each_thread_records_its_own_wrapper():
    def work(index):
        fast, x = tracer.jit(lambda x: x.sin() * index), torch.randn(3)
        warm(warm, fast, x)
        with replaying(fast):
            assert_close(fast(x + 1), (x + 1).sin() * index)

    on_every_thread(work)


def test_writes_to_arguments_stay_with_their_thread():
    @tracer.jit
    def accumulate(total, log, x):
        log.append(total.add_(x) * 1)

    def work(index):
        total = torch.zeros(2)
        for step in range(1, 30):
            log = []
            accumulate(total, log, torch.full((2,), float(index)))
            assert_close(log, [torch.full((2,), float(index * step))])

    on_every_thread(work)
    assert tracer.stats(accumulate).hits > 0


def test_recording_neither_captures_nor_disturbs_other_work(model):
    fast, x, total, stop = tracer.jit(model), torch.randn(2, 4), torch.zeros(()), threading.Event()

    def other_work():
        rounds = 0
        while not stop.is_set():
            with torch.no_grad():
                assert type(torch.ones(rounds % 5 + 2).shape[0]) is int
                total.add_(1)
            rounds += 1
        return rounds

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(other_work)
        try:
            for rows in (2, 3, 4):
                assert warm(fast, torch.randn(rows, 4)).requires_grad
        finally:
            stop.set()
    with replaying(fast):
        assert_close(fast(x), model(x))
    assert total.item() == other.result() > 0


def test_state_changed_by_another_thread_during_recording_is_not_missed():
    settings = {"scale": 0}
    fast, x = tracer.jit(lambda x: (x * settings["scale"]).sin().cos().neg()), torch.ones(2)
    with ThreadPoolExecutor(1) as pool:
        for scale in range(1, 30):
            tracer.reset(fast)
            fast(x)
            change = pool.submit(settings.update, scale=scale)
            warm(fast, x)
            change.result()
            assert_close(fast(x), (x * scale).sin().cos().neg())
            assert settings == {"scale": scale}


def test_a_stale_state_fails_its_check_whatever_other_threads_found():
    class Overwritten(BulkCheck):
        """As if another thread's check, which passed, wrote just after each write of this one."""

        _last_failed = property(lambda self: None, lambda self, guard: None)

    settings = {"scale": 2}
    fast = tracer.jit(lambda x: x * settings["scale"])
    fast(torch.ones(2))
    check = Overwritten(jit_of(fast).entries()[0].guards.on_state)
    assert check()
    settings["scale"] = 3
    assert not check()


def test_a_counter_that_replays_loses_no_update():
    counts = {"calls": 0}

    @tracer.jit
    def count(x):
        counts["calls"] += 1
        return x.shape

    x = torch.ones(2)
    warm(count, x)
    before = counts["calls"]
    on_every_thread(lambda _: [count(x) for _ in range(2000)])
    assert counts["calls"] - before == 2000 * THREADS


def test_first_hits_that_come_together_reach_the_handler():
    table = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Dropout()).eval()

    def look_up(ids):
        try:
            return table(ids).shape
        except IndexError:
            return None

    for _ in range(10):
        fast = tracer.jit(look_up)
        fast(torch.tensor([1]))

        def work(index, fast=fast):
            ids = torch.tensor([9 if index % 2 else 1])
            assert fast(ids) == look_up(ids)

        on_every_thread(work)

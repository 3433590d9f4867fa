"""Locks, other threads, signals and forks, landing between any two lines of a call."""

import asyncio
import contextlib
import functools
import gc
import io
import itertools
import os
import queue
import signal
import sys
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import tqdm

from tests.cases.interleave import AtStep, between_lines, interleaved, on_another_thread, when_free
from tests.cases.kit import SIZES, across, attempt, calls, data, mlp, phases, replays, replays_in_parts


def at_each_step(action, build, warm_calls):
    """Yield `outcome()` with `action` at step 0, 1, ... of a call. `build()` gives a new `(call, outcome)`."""
    for step in itertools.count():
        call, outcome = build()
        for _ in range(warm_calls):
            call()
        injected = AtStep(step, action)
        result = attempt(interleaved, injected, call)
        if not injected.happened:
            return
        yield outcome(result)


@replays_in_parts
def counter_under_a_lock(jit):
    lock, state, model, theirs = threading.Lock(), SimpleNamespace(count=0), mlp(), []

    def serve(x):
        with lock:
            state.count += 1
        return model(x)

    def count_too():
        state.count += 1
        theirs.append(1)

    fast = jit(serve)
    yield from calls(lambda: (interleaved(when_free(lock, count_too), fast, data()), state.count - len(theirs)), 12)


@replays_in_parts
def scratch_buffer_under_a_lock(jit):
    lock, buffer, model = threading.Lock(), torch.zeros(2, 4), mlp().requires_grad_(False)

    def predict(x):
        with lock:
            buffer.copy_(x)
            return model(buffer)

    fast, overwrite = jit(predict), when_free(lock, lambda: buffer.fill_(torch.nan))
    yield from across(lambda n: interleaved(overwrite, fast, data() + n), SIZES)


def tensor_counter_before_a_branch_on_data(jit):
    lock, total, theirs = threading.Lock(), torch.zeros(1), []

    def count(x):
        with lock:
            total.add_(1)
        return x if x[0, 0] > 0 else -x

    def count_too():
        total.add_(1)
        theirs.append(1)

    fast = jit(count)
    for sign in (1, 1, 1, 1, -1, 1, -1, -1, -1, 1):
        yield interleaved(when_free(lock, count_too), fast, data().abs() * sign), total.item() - len(theirs)


def lock_that_is_tried(jit):
    lock = threading.Lock()

    def if_idle(x):
        if not lock.acquire(blocking=False):
            return None
        try:
            return x * 2
        finally:
            lock.release()

    fast = jit(if_idle)
    yield from phases(lambda: fast(data()), lock.acquire, lock.release)


def list_that_another_thread_appends_to(jit):
    events, sent = [0], []

    def feed():
        events.append(1)
        sent.append(1)

    def read(x):
        y = x.tanh()
        return y if events else -y

    fast = jit(read)
    yield from across(lambda n: (interleaved(on_another_thread(feed), fast, data(n)), len(events) - len(sent)), SIZES)


def random_numbers_that_another_thread_draws(jit):
    draws = []
    draw = on_another_thread(lambda: draws.append(torch.randint(2**62, ()).item()))

    def branch(x):
        y = x.tanh()
        return y if y.sum() > 0 else -y

    fast = jit(branch)
    yield from across(lambda n: interleaved(draw, fast, data(n)), SIZES)
    yield "repeated draws", len(draws) - len(set(draws))
    torch.manual_seed(0)


def size_sent_to_a_consumer(jit):
    sizes, received = queue.Queue(), []

    def drain():
        while not sizes.empty():
            size = sizes.get()
            received.append((type(size).__name__, size + 0))

    def report(x):
        sizes.put(x.shape[0])
        return x * 2

    fast = jit(report)
    yield from across(lambda n: interleaved(on_another_thread(drain), fast, data(n)), SIZES)
    drain()
    yield received


def flag_set_by_a_signal_handler(jit):
    def build():
        run, sizes = SimpleNamespace(stop=False), itertools.count(2)
        signal.signal(signal.SIGUSR1, lambda *_: setattr(run, "stop", True))

        def iterate(x):
            for _ in range(2):
                if run.stop:
                    break
                x = x.tanh()
            return x

        fast = jit(iterate)
        return lambda: fast(data(next(sizes))), lambda _: (run.stop, fast(torch.ones(2)).tolist() == [1, 1])

    for warm_calls in (0, 1, 4):
        yield set(at_each_step(lambda: signal.raise_signal(signal.SIGUSR1), build, warm_calls))


def raise_on_signal(error):
    def handler(*_):
        raise error

    signal.signal(signal.SIGUSR1, handler)
    return lambda: signal.raise_signal(signal.SIGUSR1)


def timeout_raised_by_a_signal_handler(jit):
    model, given = mlp(), data()

    def build():
        fast = jit(lambda x: model(x).tanh())
        return lambda: fast(given), repr

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for warm_calls in (0, 5):
            yield set(at_each_step(raise_on_signal(TimeoutError("too slow")), build, warm_calls))
    yield [str(warning.message) for warning in caught]
    fast = jit(model)
    yield from across(lambda n: fast(data(n, 4)), SIZES)


def interrupt_leaves_effects_in_order(jit):
    def build():
        state = SimpleNamespace(steps=0, total=torch.zeros(()), calls=0)

        def step(x):
            state.steps += 1
            state.total += 1
            return x.tanh()

        def call():
            state.calls += 1
            fast(data())

        def outcome(_):
            return state.calls - 1 <= state.total.item() <= state.steps <= state.calls

        fast = jit(step)
        return call, outcome

    for warm_calls in (0, 5):
        yield set(at_each_step(raise_on_signal(InterruptedError()), build, warm_calls))


def fork_while_another_thread_records(jit):
    fast, codes = jit(lambda x: x.tanh() * 2), set()

    def fork():
        child = os.fork()
        if not child:
            works = attempt(lambda: torch.equal(fast(torch.zeros(7)), torch.zeros(7))) is True
            os._exit(0 if works and gc.isenabled() else 1)
        codes.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    with between_lines(on_another_thread(fork)):
        result = fast(data())
    yield result, codes


def on_four_threads(work):
    with ThreadPoolExecutor(4) as pool:
        return [*pool.map(work, range(4))]


def shared_queue_gives_each_item_once(jit):
    waiting, model = [], mlp()

    @jit
    def take(x):
        item = waiting.pop()
        model(x.expand(2000, 4))
        return item

    for _ in range(5):
        waiting.append(0)
        take(data(4))
    waiting += range(80)
    yield sorted(
        item for items in on_four_threads(lambda _: [take(torch.ones(4)) for _ in range(20)]) for item in items
    )


def drained_after_the_work(jit, inbox):
    """A call that takes what has arrived, and computes with it."""

    def drain(x):
        taken = [*inbox]
        inbox.clear()
        return x.sin(), taken

    return jit(drain)


def arrival_during_the_work(fast, arrive):
    """One call, with `arrive()` just before its torch call, whether that is in the function or in its trace."""

    def on_event(frame, event, callee):
        if event == "c_call" and callee.__name__ == "sin":
            sys.setprofile(None)
            arrive()

    sys.setprofile(on_event)
    try:
        return fast(data())
    finally:
        sys.setprofile(None)


def signal_handler_adds_to_a_list_that_the_call_clears(jit):
    inbox = []
    fast = drained_after_the_work(jit, inbox)
    yield from calls(lambda: fast(data()))
    signal.signal(signal.SIGUSR1, lambda *_: inbox.append("late"))
    yield arrival_during_the_work(fast, lambda: signal.raise_signal(signal.SIGUSR1)), inbox


def daemon_thread_adds_to_a_list_that_the_call_clears(jit):
    inbox, go = [], threading.Event()
    fast = drained_after_the_work(jit, inbox)
    yield from calls(lambda: fast(data()))
    worker = threading.Thread(target=lambda: go.wait() and inbox.append("late"), daemon=True)
    worker.start()
    yield arrival_during_the_work(fast, lambda: (go.set(), worker.join())), inbox


@replays
def edits_beside_a_timeout_and_a_progress_bar(jit):
    def give_up(*_):
        raise TimeoutError

    inbox = []
    fast = drained_after_the_work(jit, inbox)
    signal.signal(signal.SIGUSR1, give_up)
    with tqdm.tqdm(file=io.StringIO()):
        yield from calls(lambda: (inbox.append("item"), fast(data()), inbox))


@contextlib.contextmanager
def idle_thread():
    done = threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def counter_after_a_draw_loses_no_update(jit):
    counts = Counter(calls=0)

    @jit
    def serve(x):
        out = torch.rand_like(x).sin()
        counts["calls"] += 1
        return out

    with idle_thread():
        yield from calls(lambda: serve(data()))
        yield arrival_during_the_work(serve, on_another_thread(lambda: counts.update(calls=1))), dict(counts)


def argument_that_threads_share_loses_no_update(jit):
    engine = SimpleNamespace(calls=0, history=())

    def count(engine, x):
        out = torch.rand_like(x).sin()
        engine.calls += 1
        return out

    def remember(engine, x):
        out = x.sin()
        engine.history = (*engine.history[-1:], len(x))
        return out

    def meanwhile():
        engine.calls += 10
        engine.history = ("late",)

    with idle_thread():
        for fast in (functools.partial(jit(method), engine) for method in (count, remember)):
            yield from calls(lambda fast=fast: fast(data()), 6)
            yield arrival_during_the_work(fast, on_another_thread(meanwhile)), dict(vars(engine))


def sorted_list_is_never_seen_empty(jit):
    scores, lengths = [3, 1, 2], set()
    fast = jit(lambda x: (scores.sort(), x * scores[0])[1])

    def watched():
        scores.append(-len(scores))
        sys.setprofile(lambda *_: lengths.add(len(scores)))
        try:
            return fast(data())
        finally:
            sys.setprofile(None)

    with idle_thread():
        yield from calls(watched, eager=True)
    yield sorted(lengths)


@replays
def value_that_is_written_back_as_it_was_read(jit):
    state = SimpleNamespace(stop=False, has_failed=False)

    @jit
    def step(x):
        state.stop = state.stop or state.has_failed
        return x.sin()

    yield from calls(lambda: step(data()))
    yield arrival_during_the_work(step, on_another_thread(lambda: setattr(state, "stop", True))), state.stop


@replays
def log_that_another_thread_swaps_for_an_empty_one(jit):
    state, sent = SimpleNamespace(log=[]), []

    @jit
    def step(x):
        result = x.sin()
        state.log.append(result)

    def flush():
        old, state.log = state.log, []
        sent.extend(old)

    with idle_thread():
        yield from calls(lambda: step(data()))
        yield arrival_during_the_work(step, on_another_thread(flush)), len(sent), len(state.log)


@replays
def interrupt_in_a_helper_that_is_also_used_outside_the_try(jit):
    class Late(RuntimeError):
        pass

    def helper(x, method):
        return method(x)

    @jit
    def work(x):
        first = helper(x, torch.cos)
        try:
            return helper(first, torch.sin)
        except Late:
            return -first

    def interrupt():
        raise Late

    yield from calls(lambda: work(data()))
    yield arrival_during_the_work(work, interrupt)


@replays
def cache_of_its_own_replays_beside_a_thread(jit):
    def extend(cache, x):
        cache.keys = torch.cat([cache.keys, x])
        return cache.keys.sum(0)

    fast, cache = jit(extend), SimpleNamespace(keys=data())
    with idle_thread():
        yield from calls(lambda: fast(cache, data()))


def last_of_two_threads_sees_both_results(jit):
    results, weight, start = {}, torch.ones(600, 600), threading.Barrier(2)

    def work(rank, gathered):
        gathered[rank] = (weight @ weight).sum()
        return len(gathered) == 2

    fast = jit(work)
    for rank in (0, 1) * 3:
        yield fast(rank, {})
    for _ in range(4):
        results.clear()
        with ThreadPoolExecutor(2) as pool:
            yield any(pool.map(lambda rank: (start.wait(), fast(rank, results))[1], (0, 1)))


def event_loop_on_another_thread_adds_to_a_list(jit):
    inbox, go = [], threading.Event()
    fast = drained_after_the_work(jit, inbox)
    yield from calls(lambda: fast(data()))
    started = threading.Event()

    async def deliver():
        started.set()
        go.wait()
        inbox.append("late")

    worker = threading.Thread(target=asyncio.run, args=(deliver(),))
    worker.start()
    started.wait()
    yield arrival_during_the_work(fast, lambda: (go.set(), worker.join())), inbox


@replays
def timeout_that_the_call_itself_handles(jit):
    log = []

    def work(x):
        log.append("started")
        try:
            return x.cos().sin()
        except TimeoutError:
            return -x
        finally:
            log.append("cleaned up")

    def time_out():
        raise TimeoutError

    fast = jit(work)
    yield from calls(lambda: fast(data()))
    yield arrival_during_the_work(fast, time_out), list(log)
    yield from calls(lambda: fast(data()))


def write_to_an_argument_that_another_thread_shares(jit):
    total, go, added = torch.zeros(2), threading.Event(), threading.Event()

    def add_to(total, x):
        total.add_(1)
        y = x.sin()
        return y if total[0] < 7 else -y

    def other():
        go.wait()
        total[1] += 100
        added.set()

    threading.Thread(target=other, daemon=True).start()
    fast = jit(add_to)
    yield from calls(lambda: fast(total, data()), 6)
    yield arrival_during_the_work(functools.partial(fast, total), lambda: (go.set(), added.wait())), total

"""What library code does around its tensors: logs, locks, bookkeeping and the world outside."""

import contextlib
import contextvars
import copy
import datetime
import io
import itertools
import logging
import pathlib
import sys
import tempfile
import threading
import types
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import transformers
from torch import nn

from tests.cases.kit import attempt, calls, data, mlp, phases, replays, sweep, vary


def printing_logger(name):
    logging.disable(logging.NOTSET)
    logger = logging.getLogger(name)
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.setLevel(logging.WARNING)
    logger.propagate = False
    return logger


@replays
def silent_logger_turned_up(jit):
    logger = printing_logger("case")

    def layer(x):
        logger.debug("a batch of %d", len(x))
        return x + 1

    fast = jit(layer)
    changes = lambda: logger.setLevel(logging.DEBUG), lambda: logger.setLevel(logging.ERROR)
    yield from phases(lambda: fast(data()), *changes, eager=[1])


@replays
def warning_once_of_transformers(jit):
    printing_logger("transformers.case")
    logger = transformers.logging.get_logger("transformers.case")

    def layer(x, scale):
        logger.warning_once("this layer is slow")
        return x * scale

    fast = jit(layer)
    yield from sweep(lambda scale: fast(data(), scale), 2, 3)


@replays
def warning_behind_a_flag(jit):
    state = types.SimpleNamespace(warned=False)

    def layer(x):
        if not state.warned:
            warnings.warn("said once", stacklevel=1)
            state.warned = True
        return x + 1

    fast = jit(layer)

    def call():
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "said once")
            return fast(data()), len(caught), state.warned

    yield from phases(call, lambda: None, lambda: setattr(state, "warned", False))


def locks_held_around_the_work(jit):
    lock, reentrant = threading.Lock(), threading.RLock()

    def layer(x, scale):
        with lock, reentrant, reentrant:
            return x * scale

    fast = jit(layer)
    yield from sweep(lambda scale: (fast(data(), scale), lock.locked()), 2, 3)


@replays
def context_variable_set_and_reset_inside(jit):
    depth = contextvars.ContextVar("depth", default=0)

    def layer(x):
        token = depth.set(depth.get() + 1)
        try:
            return x * depth.get()
        finally:
            depth.reset(token)

    fast = jit(layer)
    yield from phases(lambda: (fast(data()), depth.get()), lambda: depth.set(4))


def context_variable_left_set(jit):
    last = contextvars.ContextVar("last", default=None)

    def layer(x):
        last.set("ran")
        return x + 1

    fast = jit(layer)

    def call():
        last.set(None)
        return fast(data()), last.get()

    yield from calls(call, 5)


@replays
def attribute_overridden_and_restored_inside(jit):
    layer = nn.LeakyReLU(0.1)

    @contextlib.contextmanager
    def steeper():
        saved = layer.negative_slope
        layer.negative_slope = saved * 2
        yield
        layer.negative_slope = saved

    def both(x):
        with steeper():
            steep = layer(x)
        return steep, layer(x)

    fast = jit(both)
    yield from vary(lambda: (fast(data()), layer.negative_slope), layer, "negative_slope", 0.3)


@replays
def attribute_set_to_the_value_it_has(jit):
    state = types.SimpleNamespace(stage="done")

    def layer(x):
        state.stage = "done"
        return x + 1

    fast = jit(layer)
    yield from phases(lambda: (fast(data()), state.stage), lambda: setattr(state, "stage", "new"))


@replays
def unread_global_changes_on_each_call(jit):
    fast = jit(lambda x, scale: torch.sin(x) * scale)
    for step in range(12):
        globals()["STEP"] = globals()[f"RESULT_{step}"] = step
        yield fast(data(), 2 + step // 6)


@replays
def unread_attributes_change_on_each_call(jit):
    model = mlp(nn.LeakyReLU(0.1))
    model.history = []
    fast = jit(model)
    for step in range(12):
        model.step, model[1].negative_slope = step, 0.1 + step // 6
        model.history.append(step)
        yield fast(data())


@replays
def unread_entry_changes_on_each_call(jit):
    run = {"scale": 2, "step": 0}
    fast = jit(lambda x: x * run["scale"])
    for step in range(12):
        run.update(step=step, scale=2 + step // 6)
        yield fast(data())


@replays
def lazy_set_up_on_the_first_call(jit):
    class Rotary(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None or len(self.table) < len(x):
                self.table = torch.arange(len(x) * 2.0)[:, None].cos()
            return x * self.table[: len(x)]

    layer = Rotary()
    fast = jit(layer)
    yield from sweep(lambda rows: (fast(data(rows, 4)), layer.table), 2, 3, 7)
    yield from phases(lambda: (fast(data()), layer.table), lambda: setattr(layer, "table", None))


@replays
def activation_stored_on_the_module(jit):
    class Probe(nn.Tanh):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    model = mlp(Probe())
    fast = jit(model)
    yield from sweep(lambda shift: (model[1].__dict__.get("last"), fast(data() + shift), model[1].last), 0, 1)


@replays
def attribute_deleted_by_the_call(jit):
    def consume(x, request):
        x = x + request.pending
        del request.pending
        return x

    fast = jit(consume)

    def call(shift):
        request = types.SimpleNamespace(pending=data() + shift, kept=1)
        return fast(data(), request), request

    yield from sweep(call, 0, 1)


def copies_of_an_argument(jit):
    def fork(state):
        shallow, deep = copy.copy(state), copy.deepcopy(state)
        deep["x"].add_(1)
        return shallow, deep, state

    fast = jit(fork)
    yield from sweep(lambda shift: fast({"x": data() + shift, "tags": ["a"]}), 0, 1)


@replays
def constant_containers_are_fresh_each_call(jit):
    fast = jit(lambda x: (x + 1, [], {"tags": ["a"]}, torch.zeros(2)))

    def call():
        out = fast(data())
        out[1].append(1)
        out[2]["tags"].append("b")
        out[3].add_(1)
        return out

    yield from calls(call, 6)


def closure_over_a_result_returned(jit):
    def scaler(x):
        total = x.sum()
        return lambda y: y * total

    fast = jit(scaler)
    yield from sweep(lambda shift: fast(data() + shift)(torch.ones(2)), 0, 1)


def print_of_a_tensor(jit):
    def layer(x):
        print(f"mean {x.mean():.3f}", x.shape)
        return x + 1

    fast = jit(layer)
    yield from sweep(lambda shift: fast(data() + shift), 0, 1)


def write_to_a_stream(jit):
    log = io.StringIO()
    fast = jit(lambda x: x + log.write("call;"))
    yield from calls(lambda: (fast(data()), log.getvalue()), 6)


def file_read_inside(jit):
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "scale")
        fast = jit(lambda x: x * int(path.read_text()) if path.exists() else x)
        yield from phases(lambda: fast(data()), lambda: path.write_text("2"), lambda: path.write_text("3"))


def numpy_random_numbers(jit):
    source = np.random.default_rng(0)
    shared, own = jit(lambda x: x * np.random.rand()), jit(lambda x: x * source.random())
    yield from calls(lambda: (shared(data()), own(data())), 6)


def dates_and_unique_ids(jit):
    stamped, named = jit(lambda x: (x + 1, datetime.datetime.now(datetime.UTC))), jit(lambda x: (x + 1, uuid.uuid4()))
    yield len({stamp for _, stamp in calls(lambda: stamped(data()), 6)})
    yield len({name for _, name in calls(lambda: named(data()), 6)})


def captured_iterator_in_a_for_loop(jit):
    steps = itertools.count()

    def layer(x):
        for step in steps:
            return x + step

    fast = jit(layer)
    yield from calls(lambda: fast(data()), 6)


def captured_array_and_bytearray_indexed(jit):
    table, flags = np.ones(2), bytearray(1)
    fast = jit(lambda x: x * float(table[0]) + flags[0])
    yield from phases(lambda: fast(data()), lambda: table.fill(3), lambda: flags.__setitem__(0, 2))


def work_done_on_another_thread(jit):
    with ThreadPoolExecutor(1) as pool:
        fast = jit(lambda x: pool.submit(torch.sin, x * 2).result() + 1)
        yield from sweep(lambda shift: fast(data() + shift), 0, 1)


def assertion_with_a_tensor_in_its_message(jit):
    def checked(x):
        assert x.max() < 10, f"largest is {x.max().item():.2f}"
        return x + 1

    fast = jit(checked)
    yield from sweep(lambda shift: attempt(fast, data() + shift), 0, 20, 30)


@replays
def warning_that_python_shows_once(jit):
    def old(x):
        if x.shape[0] > 3:
            warnings.warn("long inputs are going away", FutureWarning, stacklevel=1)
        warnings.warn("this layer is going away", FutureWarning, stacklevel=1)
        return x + 1

    fast = jit(old)
    for action in ("default", "ignore", "always", "default"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            for rows in (2, 2, 2, 3, 3, 4, 5, 6, 2):
                yield fast(data(rows)), [str(warning.message) for warning in caught]


def observers_of_quantisation_aware_training(jit):
    low, high, scale = torch.tensor(torch.inf), torch.tensor(-torch.inf), torch.ones(1)
    on, zero = torch.ones(1, dtype=torch.long), torch.zeros(1, dtype=torch.int32)

    def observe(x):
        y = torch.fused_moving_avg_obs_fake_quant(x, on, on, low, high, scale, zero, 0.3, 0, 255, 0)
        return y if y.sum() > 0 else -y

    fast = jit(observe)
    for rows in (2, 2, 2, 3, 3, 3, 4, 5, 6, 7, 8):
        yield fast(data(rows, 4)), low, high, scale


def warnings_of_torch_and_of_the_program_keep_their_order(jit):
    def normalise(x):
        warnings.warn("first", stacklevel=1)
        y = nn.functional.softmax(x)
        return y + 1 if x.sum() > 0 else y - 1

    def warned(sign):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return fast(data().abs() * sign), [str(each.message) for each in caught]

    fast = jit(normalise)
    yield from sweep(warned, 1, -1)

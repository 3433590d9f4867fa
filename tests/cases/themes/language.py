"""Corners of Python itself, where the recorder does the work of an instruction or a built-in function."""

import contextvars
import copy
import functools
import inspect
import itertools
import math
import re
import types
from collections import Counter, namedtuple
from collections.abc import Sequence

import numpy as np
import torch

from tests.cases.kit import SIZES, across, attempt, data, phases, replays, sweep, vary


def at_sizes(fast):
    return across(lambda n: fast(data(n)), SIZES)


@replays
def comprehension_with_two_variables(jit):
    fast = jit(lambda x: {name: value * 2 for name, value in {"a": x}.items()})
    yield from at_sizes(fast)


@replays
def compiled_pattern(jit):
    pattern = re.compile("a+")
    fast = jit(lambda x: x * len(pattern.sub("", "aab")) if pattern.match("ab") else x)
    yield from at_sizes(fast)


@replays
def tensor_compared_with_none(jit):
    fast = jit(lambda x: (None in (x, None), [x, None].count(None), {"a": x} == {"a": None}, x + 1))
    yield from at_sizes(fast)


@replays
def dicts_made_from_iterators(jit):
    pair = namedtuple("Pair", "left right")
    fast = jit(lambda x: (dict(zip("ab", (x, -x), strict=True)), pair(x, 1)._asdict(), Counter("aab")))
    yield from at_sizes(fast)


@replays
def iterable_that_reads_what_it_fills(jit):
    def fill(x):
        powers, places, sizes = [x], {}, set()
        powers.extend(powers[-1] * 2 for _ in range(3))
        places.update((letter, len(places)) for letter in "abc")
        sizes.update(len(sizes) for _ in range(3))
        return powers, places, sizes

    yield from at_sizes(jit(fill))


@replays
def key_of_max_sees_each_item_as_it_comes(jit):
    def largest(x):
        latest = [0]

        def items():
            for latest[0] in (1, 3, 2):
                yield latest[0]

        return x * max(items(), key=lambda _: latest[0])

    yield from at_sizes(jit(largest))


def division_that_fails_after_an_effect(jit):
    def scale(x):
        x.mul_(2)
        try:
            factor = 1 / (len(x) - 9)
        except ZeroDivisionError:
            factor = 0
        return x * factor

    yield from at_sizes(jit(scale))


def division_that_fails_before_an_edit(jit):
    state = types.SimpleNamespace(count=0)

    @jit
    def scale(x):
        torch.rand(1)
        factor = 1 / (len(x) - 9)
        state.count += 1
        return x * factor

    for n in SIZES:
        yield attempt(scale, data(n)), state.count


@replays
def size_stored_and_read_back_by_iteration(jit):
    state = types.SimpleNamespace()

    def total(x):
        state.sizes = {}
        state.sizes["rows"] = len(x)
        return x * sum(state.sizes.values())

    yield from at_sizes(jit(total))


def small_int_left_in_state(jit):
    state = types.SimpleNamespace()
    fast = jit(lambda x: setattr(state, "parities", [len(x) % 2]))
    for n in SIZES:
        fast(data(n))
        yield [state.parities[0] is each for each in range(2)]


def math_on_a_tensor_gives_a_float(jit):
    fast = jit(lambda x: math.pow(x.numel() + (x > 0).sum(), 2))
    yield from at_sizes(fast)


def edit_of_what_a_cache_holds(jit):
    counts = functools.cache(lambda n: {"calls": n})

    def count(x):
        counts(len(x))["calls"] += 1
        return x * counts(len(x))["calls"]

    yield from at_sizes(jit(count))


def array_written_through_a_tensor(jit):
    def fill(x):
        array = np.ones(4, dtype=np.float32)
        torch.from_numpy(array).add_(x.sum())
        return array

    fast = jit(fill)
    yield from across(lambda n: fast(data(n)).tolist(), SIZES)


def functions_that_read_their_callers_frame(jit):
    fast = jit(lambda x, name: ("{name}".format(**vars()), type("Made", (), {}).__module__))
    yield from across(lambda name: fast(data(), name), "aaabbb")


def class_made_callable(jit):
    cls = type("Plain", (), {})
    thing = cls()
    fast = jit(lambda x: x + callable(thing))
    yield from phases(lambda: fast(data()), lambda: setattr(cls, "__call__", lambda self: None))  # noqa: B010


def old_value_of_a_context_variable(jit):
    variable = contextvars.ContextVar("variable")

    @jit
    def shift(x):
        token = variable.set(0)
        variable.reset(token)
        return x + token.old_value

    variable.set(1)
    yield from phases(lambda: shift(data()), lambda: variable.set(2))


@replays
def tuple_of_constants_is_passed_on_as_it_is(jit):
    config = types.SimpleNamespace(dims=(1, 2))
    fast = jit(lambda x, size: (x + 1, size, config.dims, config.dims[:]))

    def call():
        size, config.dims = tuple(range(3)), tuple(range(2))
        result, *found = fast(data(), size)
        return [one is other for one, other in zip(found, (size, config.dims, config.dims), strict=True)], result

    yield from phases(call)


def set_keeps_the_order_of_its_history(jit):
    def pick(x):
        chosen = {8, 0, 16, 24, 1}
        chosen.discard(8)
        chosen.add(32)
        return x + 1, chosen

    fast = jit(pick)
    yield from sweep(lambda rows: [[*part] for part in fast(data(rows))], 2, 3)


def filling_a_list_asks_for_the_length(jit):
    class Rows:
        asked = 0

        def __iter__(self):
            return iter((1, 2))

        def __len__(self):
            self.asked += 1
            return 2

    rows = Rows()
    fast = jit(lambda x: (x + 1, list(rows), tuple(rows), [*rows], max(*rows), sorted(rows)))
    yield from phases(lambda: (fast(data()), rows.asked))


def errors_of_operators_are_worded_by_python(jit):
    class Shy:
        def __rmul__(self, other):
            return NotImplemented

    for wrong in (
        lambda x: x.shape + [1],
        lambda x: 1.5 * [x],
        lambda x: [x] * Shy(),
        lambda x: x.shape < 3,
        lambda x: x.dtype - Shy(),
    ):
        fast = jit(lambda x, fails, wrong=wrong: wrong(x) if fails else x)
        yield from sweep(functools.partial(attempt, fast, data()), False, True)


def part_reads_its_callers_frame(jit):
    def scaled(x):
        return x.sin() * inspect.currentframe().f_back.f_locals["scale"]

    def outer(x, scale):
        print(end="")
        return scaled(x)

    fast = jit(outer)
    yield from sweep(lambda scale: fast(data(), scale), 2, 3)


def run_time_zero_is_a_sound_int(jit):
    table = ["zero", "one", "two"]

    def pick(index):
        return table[index]

    def look_up(x, index):
        print(end="")
        return x + 1, [pick(index) for _ in range(100)][-1]

    for _ in range(30):
        fast = jit(look_up)
        litter = [1000 + number for number in range(500)]  # Frees memory that holds other digits.
        del litter
        yield [fast(data(), index)[1] for index in (1, 0, 2)]


@replays
def nan_keeps_its_identity_and_sign(jit):
    seen = {}

    def note(x):
        seen[math.nan] = len(x)
        return torch.copysign(x, torch.full_like(x, -math.nan))

    fast = jit(note)
    yield from sweep(lambda rows: (fast(data(rows)), len(seen)), 2, 3)


def copy_of_an_object_with_a_finaliser(jit):
    closed = []

    class Handle:
        def __del__(self):
            closed.append(True)

    handle = Handle()
    fast = jit(lambda x: (copy.copy(handle), x + 1)[1])
    yield from phases(lambda: (fast(data()), len(closed)))


def alias_of_a_size(jit):
    fast = jit(lambda x: (x + 1, tuple[len(x), int]))
    for rows in SIZES:
        result, alias = fast(data(rows))
        yield result, alias.__args__


def class_that_becomes_a_sequence(jit):
    class Pair:
        def __len__(self):
            return 2

        def __getitem__(self, place):
            return (2, 3)[place]

    def scale(x, pair):
        match pair:
            case [first, _]:
                return x * first
        return x

    fast, pair = jit(scale), Pair()
    yield from phases(lambda: fast(data(), pair), lambda: Sequence.register(Pair))


@replays
def size_that_is_written_to_a_stored_cell(jit):
    state = types.SimpleNamespace()

    def mean(x):
        rows = 1
        state.rows = lambda: rows
        rows = len(x)
        return x.sum(0) / rows

    yield from at_sizes(jit(mean))


def lists_that_grow_while_they_are_walked(jit):
    def walk(items):
        yield from items

    def total(x, waiting, later):
        for number in itertools.chain(walk(waiting), later):
            x = x + number
            if number < 2:
                waiting.append(number + 1)
                later[number + 5] = None
        return x

    fast = jit(total)
    yield from sweep(lambda start: fast(data(), [start], {}), 0, 1)


def function_with_an_apply_of_its_own(jit):
    class Shifted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

        @classmethod
        def apply(cls, x):
            return super().apply(x + 1)

    yield from at_sizes(jit(lambda x: Shifted.apply(x)))


@replays
def sort_key_that_reads_its_list(jit):
    @jit
    def largest(x, numbers):
        numbers.sort(key=lambda number: (numbers.count(number), number))
        return x * numbers[-1]

    yield from sweep(lambda top: largest(data(), [top, 1, 2, 2]), 3, 4)


@replays
def size_times_an_int_too_long_to_print(jit):
    yield from at_sizes(jit(lambda x: x * (len(x) * 10**5000 % 7)))


@replays
def sort_whose_key_raises_after_a_draw(jit):
    @jit
    def order(requests, table):
        noise = torch.rand(())
        requests.sort(key=lambda request: (table[request], 0)[1])
        return noise

    def call(place):
        requests = [torch.tensor([0]), torch.tensor([place])]
        return attempt(order, requests, data(4)), requests

    yield from sweep(call, 1, 9)


def pattern_follows_the_match_args_of_today(jit):
    class Point:
        __match_args__ = ("a",)
        a, b, c = 1, 2, 3

    @jit
    def fast(x, point):
        match point:
            case Point(factor):
                return x * factor

    yield from vary(lambda: fast(data(), Point()), Point, "__match_args__", ("b",), ("c",))


def sort_key_that_edits_the_list(jit):
    scores, options = [3, 1, 2], {"extra": []}
    fast = jit(lambda x: (scores.sort(key=lambda score: scores.extend(options["extra"]) or score), x))
    yield from vary(lambda: (scores.reverse(), attempt(fast, data()), scores), options, "extra", [0])

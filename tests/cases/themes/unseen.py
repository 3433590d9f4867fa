"""What happens in C: calls from C to C, reads of whole objects, and state that only C holds."""

import abc
import bisect
import collections
import contextlib
import decimal
import enum
import functools
import itertools
import os
import random
import re
import sys
import types
import weakref
from types import SimpleNamespace

import numpy as np
import torch

from tests.cases.kit import SIZES, across, attempt, calls, data, phases, replays, sweep, vary


def print_through_partial(jit):
    def announce(x):
        functools.partial(print, flush=True)("step")
        return x * 2

    fast = jit(announce)
    yield from across(lambda n: fast(data(n)), SIZES)


def print_through_map(jit):
    fast = jit(lambda x: x * len(list(map(print, "ab"))))
    yield from calls(lambda: fast(data()), 6)


def random_through_starmap(jit):
    fast = jit(lambda x: x * sum(itertools.starmap(random.random, [(), ()])))
    yield from calls(lambda: fast(data()), 6)


def custom_operator_that_draws_from_python(jit):
    @torch.library.custom_op("cases::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return x + random.random()

    fast = jit(lambda x: noise(x) + 1)
    yield from across(lambda n: fast(data(n)), SIZES)


def setters_of_real_and_imag(jit):
    def join(real, imag):
        z = torch.zeros(real.shape, dtype=torch.complex64)
        z.real = real
        z.imag = imag
        return z

    fast = jit(join)
    yield from sweep(lambda shift: fast(data() + shift, data()), 0, 1)


def namespaces_compared(jit):
    default = SimpleNamespace(k=1)
    fast = jit(lambda x, config: x if config == default else -x)
    yield from sweep(lambda k: fast(data(), SimpleNamespace(k=k)), 1, 2)


def membership_of_sys_modules(jit):
    fast = jit(lambda x: x * 2 if "a_plugin" in sys.modules else x)
    yield from phases(lambda: fast(data()), lambda: sys.modules.update(a_plugin=types.ModuleType("a_plugin")))


def class_registered_with_an_abc(jit):
    class Base(abc.ABC):  # noqa: B024
        pass

    class Plain:
        pass

    item = Plain()
    fast = jit(lambda x: x * (2 if isinstance(item, Base) else 1))
    yield from phases(lambda: fast(data()), lambda: Base.register(Plain))


def precision_of_decimal(jit):
    fast = jit(lambda x: x * float(decimal.Decimal(1) / 3))
    yield from vary(lambda: fast(data()), decimal.getcontext(), "prec", 1)


def row_of_a_structured_array(jit):
    table = np.ones(2, dtype=[("a", "f4")])
    row = table[0]
    fast = jit(lambda x: x * float(row["a"]))
    yield from phases(lambda: fast(data()), lambda: table["a"].fill(3))


def error_settings_of_numpy(jit):
    zero = np.float64(0)
    np.seterr(all="ignore")
    fast = jit(lambda x: x * float(np.log(zero)))
    yield from phases(lambda: attempt(fast, data()), lambda: np.seterr(all="raise"))


def numpy_view_of_a_tensor_that_is_written(jit):
    tensor = torch.zeros(3)
    view = tensor.numpy()

    def scale(x):
        tensor.copy_(x[0, :3].gt(5))
        return x * float(view.sum())

    fast = jit(scale)
    yield from across(lambda value: fast(torch.full((2, 4), float(value))), range(10))


def size_inside_a_sentence(jit):
    known = {"got a batch of size 3"}
    fast = jit(lambda x: x * 2 if f"got a batch of size {x.shape[0]}" in known else x)
    yield from across(lambda n: fast(data(n)), SIZES)


def sizes_compared_by_identity(jit):
    fast = jit(lambda x, y: x.sum() + (1 if x.shape[0] is y.shape[0] else 0))
    yield from across(lambda n: fast(data(n), data(8)), SIZES)


@replays
def update_of_an_empty_dict(jit):
    class Table(dict):
        pass

    for table in ({}, Table(), collections.defaultdict(int), collections.Counter()):
        fast = jit(lambda x, table=table: x * table.get("scale", 1))
        yield from phases(lambda fast=fast: fast(data()), functools.partial(table.update, {"scale": 5}))


@replays
def update_of_empty_attributes(jit):
    class Options:
        scale = 1

    for owner in (Options(), SimpleNamespace()):
        fast = jit(lambda x, owner=owner: x * getattr(owner, "scale", 1))
        yield from phases(lambda fast=fast: fast(data()), functools.partial(vars(owner).update, {"scale": 5}))


@replays
def attributes_of_either_object(jit):
    chosen, default = SimpleNamespace(alpha=1.0), SimpleNamespace(alpha=2.0)
    fast = jit(lambda x: x * sum((chosen or default).__dict__.values()))
    yield from vary(lambda: fast(data()), chosen, "alpha", 7.0)


@replays
def weak_reference_that_python_shares(jit):
    first, second = torch.nn.ReLU(), torch.nn.ReLU()
    reference = weakref.ref(first)
    fast = jit(lambda x, layer: x + (weakref.ref(layer) is reference))
    yield from sweep(lambda layer: fast(data(), layer), first, second)


@replays
def equality_of_built_in_methods(jit):
    first, second = [], []
    state = SimpleNamespace(add=first.append)
    fast = jit(lambda x, items: x + (items.append == state.add))
    yield from sweep(lambda items: fast(data(), items), first, second)


@replays
def text_of_a_numpy_scalar_under_legacy_printing(jit):
    fast = jit(lambda x: x * len(repr(np.float64(1 / 3))))
    for legacy in (False, "1.13"):
        with np.printoptions(legacy=legacy):
            yield from calls(lambda: fast(data()))


def iterator_over_an_array_that_a_tensor_writes_to(jit):
    def first_element(x):
        array = np.zeros(4, dtype=np.float32)
        elements = iter(array)
        torch.from_numpy(array).add_(x[0])
        return x + float(next(elements))

    fast = jit(first_element)
    yield from sweep(lambda shift: fast(data() + shift), 0, 5)


@replays
def sort_that_raises_midway(jit):
    def sort(x, last):
        items = [3, 1, 2, last]
        with contextlib.suppress(TypeError):
            items.sort()
        return x * items[0]

    fast = jit(sort)
    yield from sweep(lambda last: fast(data(), last), "text", 0)


def order_of_an_edited_set(jit):
    def weigh(x, members):
        members.add(9)
        return x * next(iter(members))

    def shrunk():
        members = set(range(100))
        for member in members - {2, 3}:
            members.discard(member)
        return members

    fast = jit(weigh)
    yield from sweep(lambda make: fast(data(), make()), lambda: {2, 3}, shrunk)


@replays
def static_method_that_is_initialised_again(jit):
    class Scale:
        factor = staticmethod(lambda: 2)

    fast = jit(lambda x: x * Scale.factor())
    yield from phases(lambda: fast(data()), lambda: vars(Scale)["factor"].__init__(lambda: 3))


@replays
def number_subclass_that_words_itself(jit):
    run = SimpleNamespace(name="first")

    class Step(int):
        def __repr__(self):
            return run.name

    step = Step(3)
    fast = jit(lambda x: (x + 1, f"{step}"))
    yield from vary(lambda: fast(data()), run, "name", "second")


def rounding_of_a_decimal(jit):
    number = decimal.Decimal("2.675")
    fast = jit(lambda x: x * float(round(number, 2)))
    for rounding in (decimal.ROUND_HALF_EVEN, decimal.ROUND_DOWN):
        with decimal.localcontext(rounding=rounding):
            yield from calls(lambda: fast(data()))


def new_weak_reference_that_is_the_stored_one(jit):
    class Owner:
        pass

    first, second = Owner(), Owner()
    state = SimpleNamespace(latest=weakref.ref(first))
    fast = jit(lambda x, owner: (x * (state.latest is not None), weakref.ref(owner)))
    yield from sweep(lambda owner: fast(data(), owner)[1]() is first, first, second)


def cached_function_that_sorts_the_state(jit):
    order = []

    @functools.lru_cache
    def plan(size):
        first = order[0]
        order.sort()
        return size * first

    fast = jit(lambda x: x * plan(len(x)))
    for size in (2, 2, 3, 3, 4, 5, 5, 6, 7):
        order[:] = 3, 1, 2
        yield fast(data(size)), order


@replays
def iterator_over_a_class_sees_a_later_write(jit):
    class Settings:
        scale = 1

    @jit
    def fast(x, scale):
        items = iter(vars(Settings).items())
        Settings.scale = scale
        return x * dict(items)["scale"]

    yield from across(lambda scale: (setattr(Settings, "scale", 1), fast(data(), scale)), range(8))


def cache_that_is_named_after_another_function(jit):
    @functools.wraps(torch.nn.functional.silu)
    @functools.lru_cache
    def shifted(x):
        return x + 1

    fast = jit(lambda x: shifted(x * 2))
    yield from sweep(lambda rows: fast(data(rows)), 2, 3)


def python_of_an_enumeration_that_c_code_runs(jit):
    ranks = {"LOW": 1, "HIGH": 3}

    class Level(enum.Enum):
        LOW, HIGH = 1, 2

        def __lt__(self, other):
            return ranks[self.name] < ranks[other.name]

    class Folder(enum.Enum):
        LOW = 1

        def __fspath__(self):
            return f"rank{ranks[self.name]}"

    class Replacement(str):
        def __call__(self, match):
            return str(ranks["LOW"])

    replacement = Replacement()

    class Kind(enum.Enum):
        LOW = 1
        rank = property(lambda self: ranks[self.name])

    for look in (
        lambda: os.fspath(Folder.LOW),
        lambda: re.sub("a", replacement, "abc"),
        lambda: bisect.bisect([Level.HIGH], Level.LOW),
        lambda: "{kind.rank}".format_map({"kind": Kind.LOW}),
        lambda: "{{{kind.rank}}}".format(kind=Kind.LOW),  # noqa: UP032
    ):
        fast = jit(lambda x, look=look: (x + 1, look()))
        yield from vary(lambda fast=fast: fast(data()), ranks, "LOW", 5)


def special_methods_of_a_container_run_only_where_python_runs_them(jit):
    state = SimpleNamespace(keys="ab", lengths=0)

    class Keys(set):
        def __iter__(self):
            return iter(state.keys)

    class Counted(list):
        def __len__(self):
            state.lengths += 1
            return 0

    keys, factors = Keys(), Counted([2, 3])
    for fast in (jit(lambda x: (x + 1, dict.fromkeys(keys))), jit(lambda x: [x * factor for factor in factors])):
        yield from vary(lambda fast=fast: (fast(data()), state.lengths), state, "keys", "c")

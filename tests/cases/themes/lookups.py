"""The many routes by which Python reaches a value that is no argument."""

import abc
import contextvars
import dataclasses
import enum
import functools
import operator
import os
import sys
import threading
import types
import typing
import warnings
import weakref
from collections import ChainMap, defaultdict
from unittest import mock

import torch
from torch import nn

from tests.cases.kit import attempt, calls, data, mlp, phases, replays, sweep, vary


@replays
def environment_variable_set_and_unset(jit):
    fast = jit(lambda x: x * float(os.environ.get("CASE_SCALE", "1")) + len(os.getenv("CASE_SHIFT", "")))
    yield from phases(
        lambda: fast(data()),
        lambda: os.environ.update(CASE_SCALE="2"),
        lambda: os.environ.update(CASE_SCALE="3", CASE_SHIFT="ab"),
        lambda: os.environ.pop("CASE_SCALE"),
    )


@replays
def absent_attribute_behind_hasattr_and_except(jit):
    options = types.SimpleNamespace()

    def layer(x):
        try:
            x = x + options.shift
        except AttributeError:
            x = -x
        return x * 2 if hasattr(options, "double") else x

    fast = jit(layer)
    changes = lambda: setattr(options, "shift", 1), lambda: setattr(options, "double", None), vars(options).clear
    yield from phases(lambda: fast(data()), *changes)


@replays
def absent_buffer_and_parameter_registered_later(jit):
    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x) * getattr(self, "gain", 1)

    layer = Layer(4, 4, bias=False)
    fast = jit(layer)
    yield from phases(
        lambda: fast(data()),
        lambda: layer.register_buffer("gain", data(4)),
        lambda: setattr(layer, "bias", nn.Parameter(data(4))),
        lambda: delattr(layer, "gain"),
    )


@replays
def builtin_shadowed_by_a_new_global(jit):
    fast = jit(lambda x: x * round(2.6))
    yield from phases(lambda: fast(data()), lambda: globals().update(round=lambda _: 7), lambda: globals().pop("round"))


@replays
def attribute_with_a_computed_name(jit):
    scales = types.SimpleNamespace(**{f"scale_{index}": index + 1 for index in range(3)})
    fast = jit(lambda x: sum(x * getattr(scales, f"scale_{index}") for index in range(3)))
    yield from vary(lambda: fast(data()), scales, "scale_" + str(2), 10)


@replays
def attribute_named_by_other_state(jit):
    settings = types.SimpleNamespace(chosen="low", low=1, high=5)
    fast = jit(lambda x: x * getattr(settings, settings.chosen))
    yield from vary(lambda: fast(data()), settings, "low", 2)
    settings.chosen = "high"
    yield from vary(lambda: fast(data()), settings, "high", 6)


@replays
def attribute_through_attrgetter(jit):
    config = types.SimpleNamespace(inner=types.SimpleNamespace(factor=2))
    read = operator.attrgetter("inner.factor")
    fast = jit(lambda x: x * read(config))
    yield from vary(lambda: fast(data()), config.inner, "factor", 3)


@replays
def attributes_through_vars(jit):
    weights = types.SimpleNamespace(first=1, second=2)
    fast = jit(lambda x: x * sum(vars(weights).values()))
    yield from phases(lambda: fast(data()), lambda: setattr(weights, "first", 5), lambda: setattr(weights, "third", 3))


def attribute_through_a_format_string(jit):
    config = types.SimpleNamespace(label="a")
    template = "{0.label}!"
    fast = jit(lambda x: (x + 1, template.format(config)))
    yield from vary(lambda: fast(data()), config, "label", "b")


def global_through_globals_and_eval(jit):
    name = "HIDDEN_" + "SCALE".upper()
    globals()[name] = 2
    by_dict, by_eval = jit(lambda x: x * globals()[name]), jit(lambda x: x * eval(name))
    yield from vary(lambda: (by_dict(data()), by_eval(data())), globals(), name, 3)


@replays
def default_arguments_replaced(jit):
    def layer(x, scale=2, *, shift=0):
        return x * scale + shift

    direct, nested = jit(layer), jit(lambda x: layer(x) + 1)
    yield from vary(lambda: (direct(data()), nested(data())), layer, "__defaults__", (3,))
    yield from vary(lambda: (direct(data()), nested(data())), layer.__kwdefaults__, "shift", 1)


@replays
def mutable_default_edited(jit):
    table = {"scale": 2}
    fast = jit(lambda x, table=table: x * table["scale"])
    yield from vary(lambda: fast(data()), table, "scale", 3)


@replays
def code_of_a_function_swapped(jit):
    def layer(x):
        return x + 1

    fast = jit(lambda x: layer(x) * 2)
    yield from vary(lambda: fast(data()), layer, "__code__", (lambda x: x - 1).__code__)


@replays
def attribute_of_a_function(jit):
    def layer(x):
        return x * layer.scale

    layer.scale = 2
    fast = jit(layer)
    yield from vary(lambda: fast(data()), layer, "scale", 3)


@replays
def property_and_its_backing_field(jit):
    class Layer(nn.Module):
        _width = 4

        @property
        def scale(self):
            return self._width**-0.5

        def forward(self, x):
            return x * self.scale

    layer = Layer()
    fast = jit(layer)
    yield from vary(lambda: fast(data()), layer, "_width", 16)
    yield from vary(lambda: fast(data()), Layer, "scale", property(lambda self: 7))


@replays
def cached_property_invalidated(jit):
    class Table:
        size = 2

        @functools.cached_property
        def values(self):
            return torch.full((4,), float(self.size))

    table = Table()
    fast = jit(lambda x: x * table.values)
    yield from phases(lambda: fast(data()), lambda: setattr(table, "size", 3), lambda: delattr(table, "values"))


@replays
def descriptor_and_getattr_fallback(jit):
    store = {"scale": 2, "shift": 1}

    class Stored:
        def __get__(self, instance, owner):
            return store["scale"]

    class Options:
        scale = Stored()

        def __getattr__(self, name):
            if name not in store:
                raise AttributeError(name)
            return store[name]

    options = Options()
    fast = jit(lambda x: x * options.scale + options.shift)
    yield from phases(lambda: fast(data()), lambda: store.update(scale=3), lambda: store.update(shift=5))


@replays
def slots_of_a_captured_object(jit):
    @dataclasses.dataclass(slots=True)
    class Options:
        scale: int

    options = Options(2)
    fast = jit(lambda x: x * options.scale)
    yield from vary(lambda: fast(data()), options, "scale", 3)


@replays
def class_of_an_instance_reassigned(jit):
    class Up:
        def __call__(self, x):
            return x + 1

    class Down:
        def __call__(self, x):
            return x - 1

    step = Up()
    fast = jit(lambda x: step(x) * 2)
    yield from vary(lambda: fast(data()), step, "__class__", Down)
    yield from vary(lambda: fast(data()), Up, "__call__", lambda self, x: x * 5)


@replays
def operator_method_added_to_a_class(jit):
    class Switch:
        pass

    switch = Switch()
    fast = jit(lambda x: x + 1 if switch else x - 1)
    yield from phases(lambda: fast(data()), lambda: setattr(Switch, "__bool__", lambda self: False))


@replays
def lru_cache_of_a_pure_function(jit):
    @functools.lru_cache
    def ramp(width):
        return torch.arange(float(width))

    fast = jit(lambda x: x * ramp(x.shape[-1]))
    yield from sweep(lambda width: fast(data(2, width)), 4, 5, 6)
    yield from phases(lambda: fast(data()), lambda: ramp(4).add_(1))


def lru_cache_cleared(jit):
    settings = {"scale": 2}
    scale = functools.cache(lambda: settings["scale"])
    fast = jit(lambda x: x * scale())
    yield from phases(lambda: fast(data()), lambda: settings.update(scale=3), scale.cache_clear)


@replays
def context_variable_read(jit):
    scale = contextvars.ContextVar("scale", default=2)
    fast = jit(lambda x: x * scale.get())
    yield from phases(lambda: fast(data()), lambda: scale.set(3))
    yield from calls(lambda: contextvars.Context().run(fast, data()))


@replays
def thread_local_read(jit):
    local = threading.local()
    fast = jit(lambda x: x * getattr(local, "scale", 1))
    yield from phases(lambda: fast(data()), lambda: setattr(local, "scale", 2))
    results = []
    other = threading.Thread(target=lambda: results.extend(calls(lambda: fast(data()))))
    other.start()
    other.join()
    yield results


@replays
def partial_with_edited_keywords(jit):
    activation = functools.partial(nn.functional.leaky_relu, negative_slope=0.1)
    fast = jit(lambda x: activation(x) + 1)
    yield from vary(lambda: fast(data()), activation.keywords, "negative_slope", 0.5)


@replays
def functional_patched_on_its_module(jit):
    fast = jit(mlp(nn.GELU()))
    yield from calls(lambda: fast(data()))
    with mock.patch("torch.nn.functional.gelu", lambda x, approximate: x * 3):
        yield from calls(lambda: fast(data()))
    yield from calls(lambda: fast(data()))


@replays
def tensor_method_patched(jit):
    fast = jit(lambda x: x.sin() + 1)
    yield from calls(lambda: fast(data()))
    with mock.patch.object(torch.Tensor, "sin", lambda self: self * 3):
        yield from calls(lambda: fast(data()))
    yield from calls(lambda: fast(data()))


@replays
def import_inside_the_function(jit):
    settings = sys.modules["case_settings"] = types.ModuleType("case_settings")
    settings.SCALE = 2

    def layer(x):
        from case_settings import SCALE

        return x * SCALE

    fast = jit(layer)
    yield from vary(lambda: fast(data()), settings, "SCALE", 3)


@replays
def python_module_passed_through_a_local(jit):
    settings = types.ModuleType("settings")
    settings.SCALE = 2

    def scale_of(module):
        return module.SCALE

    fast = jit(lambda x: x * scale_of(settings))
    yield from vary(lambda: fast(data()), settings, "SCALE", 3)


@replays
def nested_containers_edited_in_place(jit):
    plan = {"steps": [{"scale": 2}, {"scale": 3}], "skip": set()}

    def run(x):
        for index, step in enumerate(plan["steps"]):
            x = x if index in plan["skip"] else x * step["scale"] + 1
        return x

    fast, steps = jit(run), plan["steps"]
    changes = lambda: steps[1].update(scale=5), steps.reverse, lambda: plan["skip"].add(0), steps.pop
    yield from phases(lambda: fast(data()), *changes)


@replays
def chain_map_and_mapping_proxy(jit):
    overrides, defaults = {}, {"scale": 2, "shift": 0}
    chained, proxy = ChainMap(overrides, defaults), types.MappingProxyType(defaults)
    fast = jit(lambda x: x * chained["scale"] + proxy["shift"])
    yield from phases(lambda: fast(data()), lambda: overrides.update(scale=3), lambda: defaults.update(shift=1))


@replays
def defaultdict_filled_by_reading(jit):
    scales = defaultdict(lambda: 2)
    fast = jit(lambda x: x * scales["main"])
    yield from phases(lambda: (fast(data()), dict(scales)), lambda: scales.update(main=3), scales.clear)


def weak_reference_that_dies(jit):
    class Teacher:
        scale = 2

    alive = [Teacher()]
    teacher = weakref.ref(alive[0])
    fast = jit(lambda x: x if teacher() is None else x * teacher().scale)
    yield from phases(lambda: fast(data()), lambda: setattr(alive[0], "scale", 3), alive.clear)


@replays
def enum_matched(jit):
    Pooling = enum.Enum("Pooling", "MEAN MAX")
    config = types.SimpleNamespace(pooling=Pooling.MEAN)

    def pool(x):
        match config:
            case types.SimpleNamespace(pooling=Pooling.MEAN):
                return x.mean(0)
        return x.amax(0)

    fast = jit(pool)
    yield from vary(lambda: fast(data()), config, "pooling", Pooling.MAX)


def singledispatch_given_a_new_rule(jit):
    @functools.singledispatch
    def activate(x):
        return x + 1

    fast = jit(lambda x: activate(x) * 2)
    yield from phases(lambda: fast(data()), lambda: activate.register(torch.Tensor, lambda x: x - 1))


@replays
def attribute_stored_on_a_tensor(jit):
    weight = nn.Parameter(data(4))
    weight.scale = 2
    fast = jit(lambda x: x * weight * weight.scale + getattr(x, "shift", 0))
    yield from vary(lambda: fast(data()), weight, "scale", 3)
    x = data()
    yield from phases(lambda: fast(x), lambda: setattr(x, "shift", 1))


@replays
def lru_cache_counts_and_order(jit):
    width = functools.lru_cache(maxsize=2)(len)
    fast = jit(lambda x: x * width("kept"))
    yield from calls(lambda: fast(data()))
    for other in ("a", "b", "c"):
        yield width(other), fast(data()), tuple(width.cache_info())


def bounded_cache_that_evicts_and_refills(jit):
    settings = {"scale": 2}
    scale = functools.lru_cache(maxsize=1)(lambda name: settings["scale"])
    fast = jit(lambda x: x * scale("kept"))
    yield from phases(lambda: fast(data()), lambda: (settings.update(scale=3), scale("other"), scale("kept")))


@typing.runtime_checkable
class Rows(typing.Iterable[int], typing.Protocol):
    def width(self): ...


def instance_of_a_protocol(jit):
    fast = jit(lambda x, thing: x * 2 if isinstance(thing, Rows) else x)
    table = type("Table", (list,), {"width": len})()
    yield from sweep(lambda thing: fast(data(), thing), table, type("Other", (), {})())


def patch_on_what_a_functional_calls(jit):
    fast = jit(nn.Sequential(nn.Linear(128, 128), nn.ReLU()))
    with torch.no_grad():
        yield from calls(lambda: fast(data(2, 128)))
        with mock.patch.object(torch, "relu", torch.tanh):
            yield from calls(lambda: fast(data(2, 128)))


@replays
def patch_that_wraps_a_functional_runs_once(jit):
    original, fast = nn.functional.linear, jit(nn.Linear(128, 128))
    with mock.patch.object(nn.functional, "linear", lambda *args: original(*args) * 2):
        yield from sweep(lambda rows: fast(data(rows, 128)), 2, 3)


def proxy_with_a_dict_of_its_own(jit):
    class Proxy:
        @property
        def __dict__(self):
            return {"scale": 1}

    proxy = Proxy()
    proxy.scale = 2
    fast = jit(lambda x: x * proxy.scale)
    yield from vary(lambda: fast(data()), proxy, "scale", 3)


def cached_function_of_a_size_that_reads_an_edit(jit):
    settings = {"scale": 1}
    scale = functools.cache(lambda rows: rows * settings["scale"])

    def layer(x):
        settings["scale"] = 2
        result = x * scale(len(x))
        settings["scale"] = 1
        return result

    fast = jit(layer)
    for rows in (2, 3, 3, 4, 5, 5, 6, 6):
        yield fast(data(rows))


def class_that_becomes_abstract(jit):
    class Scale(abc.ABC):  # noqa: B024
        factor = 2

    def make_abstract():
        Scale.apply = abc.abstractmethod(lambda self: None)
        abc.update_abstractmethods(Scale)

    fast = jit(lambda x: x * Scale().factor)
    yield from phases(lambda: attempt(fast, data()), make_abstract)


@replays
def list_that_an_exception_group_unpacks(jit):
    errors = [ValueError()]
    fast = jit(lambda x: x * len(ExceptionGroup("failed", errors).exceptions))
    yield from phases(lambda: fast(data()), lambda: errors.append(KeyError()))


@replays
def cached_list_for_two_sizes_that_were_equal(jit):
    padding = functools.cache(lambda size: [-size % 8 // 2, size % 2])
    fast = jit(lambda x: nn.functional.pad(x, padding(x.shape[1]) + padding(x.shape[0])))
    yield from sweep(lambda shape: fast(data(*shape)), (3, 3), (5, 5), (3, 6), (7, 2))


def hash_of_a_tensor_as_a_key(jit):
    first, second = data(), data()
    scales = {hash(first): 2, hash(second): 3}
    fast = jit(lambda x: x * scales[hash(x)])
    yield from sweep(fast, first, second)


@replays
def object_inside_the_key_of_a_copied_table(jit):
    first, second = nn.ReLU(), nn.ReLU()
    rates = {(first, "rate"): 1, (second, "rate"): 5}
    fast = jit(lambda x, layer: x * {**rates}[layer, "rate"])
    yield from sweep(lambda layer: fast(data(), layer), first, second)


def key_whose_hash_has_changed(jit):
    key = dataclasses.make_dataclass("Key", ["rate"], unsafe_hash=True)(1)
    scales = {key: 2}
    fast = jit(lambda x: [x * each.rate * scale for each, scale in scales.items()])
    yield from vary(lambda: fast(data()), key, "rate", 3)


@replays
def namespace_that_is_also_an_argument(jit):
    settings = types.ModuleType("settings")
    settings.rate = 1
    fast = jit(lambda x, table: x * table["rate"] + settings.rate)
    yield from calls(lambda: fast(data(), vars(settings)))
    earlier, settings.rate = dict(vars(settings)), 9
    yield from calls(lambda: fast(data(), earlier))


@replays
def class_attribute_through_a_generic_alias(jit):
    class Table(dict):
        scale = 2

    alias = Table[str, int]
    fast = jit(lambda x: x * alias.scale)
    yield from vary(lambda: fast(data()), Table, "scale", 3)


@replays
def owner_whose_finaliser_removes_a_hook(jit):
    layer, state = nn.Linear(4, 4), types.SimpleNamespace(owner=type("Owner", (), {"scale": 2})())
    weakref.finalize(state.owner, layer.register_forward_hook(lambda module, args, result: result + 100).remove)
    fast = jit(lambda x: layer(x) * (state.owner.scale if state.owner else 1))
    yield from phases(lambda: fast(data()), lambda: setattr(state, "owner", None))


def class_that_a_proxy_claims(jit):
    class Forwarding:
        def __getattribute__(self, name):
            return getattr(layer, name)

    layer = nn.ReLU()
    fast = jit(lambda x, thing: x * isinstance(thing, nn.Module))
    for thing in (weakref.proxy(layer), Forwarding(), object()):
        yield from calls(functools.partial(fast, data(), thing))


@replays
def cached_list_that_is_also_state(jit):
    halves = functools.cache(lambda size: [size // 2, size - size // 2])
    base = halves(8)
    fast = jit(lambda x: x * halves(len(x))[0] / base[0])
    yield from sweep(lambda rows: fast(data(rows)), 6, 8, 12)


@replays
def object_inside_a_type_alias(jit):
    limit = type("Limit", (), {"high": 1.0})()
    alias = typing.Annotated[float, limit] | None
    fast = jit(lambda x: x + typing.get_args(alias)[0].__metadata__[0].high)
    yield from vary(lambda: fast(data()), limit, "high", 2.0)


def cached_table_whose_builder_warns(jit):
    spread = functools.cache(lambda rows: torch.ones(rows, 1).std(1).nan_to_num())
    fast = jit(lambda x: x + spread(len(x)))

    def warned(rows):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return fast(data(rows)), [each.category for each in caught]

    yield from sweep(warned, 2, 3, 4)


def abstract_class_whose_metaclass_checks_subclasses(jit):
    class HasEncode(abc.ABCMeta):
        def __subclasscheck__(cls, other):
            return hasattr(other, "encode")

    class Encoder(metaclass=HasEncode):
        pass

    class Plain:
        pass

    fast = jit(lambda x: x * 2 if isinstance(Plain(), Encoder) else x)
    yield from phases(lambda: fast(data()), lambda: setattr(Plain, "encode", len))


def import_through_a_replaced_importer(jit):
    def without_math(name, *args, real=__import__, **kwargs):
        if name == "math":
            raise ImportError(name)
        return real(name, *args, **kwargs)

    @jit
    def scale(x):
        try:
            import math
        except ImportError:
            return -x
        return x * math.pi

    yield from calls(lambda: scale(data()))
    with mock.patch("builtins.__import__", without_math):
        results = [*calls(lambda: scale(data()))]
    yield results


@replays
def bare_super_in_classes_from_one_factory(jit):
    def derive(base, number):
        class Derived(base):
            level = number

            def level_above(self):
                above = super()
                return above.level

        return Derived

    middle = derive(derive(object, 1), 2)
    lowest = derive(middle, 3)()
    fast = jit(lambda method, x: x * method(lowest))
    yield from sweep(lambda method: fast(method, data()), middle.level_above, type(lowest).level_above)


def member_that_an_enumeration_makes_on_demand(jit):
    state = types.SimpleNamespace(x=None)

    class Kind(enum.Enum):
        KNOWN = 1

        @classmethod
        def _missing_(cls, value):
            member = object.__new__(cls)
            member._value_, member.doubled = value, state.x * 2
            return member

    fast = jit(lambda: Kind(7))
    for shift in range(6):
        state.x = data() + shift
        yield fast().doubled

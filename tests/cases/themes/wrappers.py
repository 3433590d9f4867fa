"""The wrapper where a program treats it as the original."""

import copy
import dataclasses
import functools
import gc
import inspect
import pickle
import types

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from tests.cases.kit import SIZES, across, calls, data, mlp, phases, replays, replays_in_parts


def halved(self, x):
    return nn.Linear.forward(self, x) / 2


@replays
def copy_keeps_a_patched_forward(jit):
    fast = jit(nn.Linear(4, 3))
    yield from calls(lambda: fast(data()))
    fast.forward = types.MethodType(halved, fast)
    yield fast(data())
    yield copy.deepcopy(fast)(data())


def pickle_keeps_a_patched_forward(jit):
    fast = jit(nn.Linear(4, 3))
    yield from across(lambda n: fast(data(n, 4)), SIZES[:4])
    fast.forward = torch.neg
    yield pickle.loads(pickle.dumps(fast))(data())


@replays
def patched_wrapper_inside_an_outer_jit(jit):
    block = jit(nn.Linear(4, 4))
    inner = block.forward
    yield from calls(lambda: block(data()))
    fast = jit(nn.Sequential(block, nn.Tanh()))
    yield from phases(lambda: fast(data()), lambda: setattr(block, "forward", lambda x: -inner(x)))


@replays
def parametrization_added_and_removed_through_the_wrapper(jit):
    original = nn.Conv1d(3, 4, 3)
    fast = jit(original)

    def call():
        return fast(data(2, 3, 5)), original(data(2, 3, 5)), sorted(fast.state_dict())

    yield from phases(
        call, lambda: parametrizations.weight_norm(fast), lambda: parametrize.remove_parametrizations(fast, "weight")
    )


@replays
def lazy_layer_changes_its_class(jit):
    fast = jit(nn.LazyLinear(3))
    yield from across(lambda n: fast(data(n, 5)), SIZES)
    yield isinstance(fast, nn.LazyLinear), isinstance(fast, nn.Linear), fast.in_features


@replays_in_parts
def scheduler_built_on_a_jitted_step(jit):
    model = nn.Linear(4, 3)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    step = optimiser.step = jit(optimiser.step)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.9)

    def train():
        optimiser.zero_grad()
        model(data()).square().mean().backward()
        optimiser.step()
        schedule.step()
        return model.weight

    yield from calls(train, 12)
    yield from calls(lambda: (step(), model.weight))


def hook_keyed_by_the_modules_of_a_parent(jit):
    net, called = nn.Sequential(jit(mlp()), nn.ReLU()), []
    names = {module: name for name, module in net.named_modules()}
    for module in names:
        module.register_forward_hook(lambda module, args, out: called.append(names[module]))
    yield from calls(lambda: (net(data()), called))


def shallow_copy_has_its_own_attributes(jit):
    fast = jit(nn.LeakyReLU(0.1))
    twin = copy.copy(fast)
    twin.negative_slope = 0.5
    yield from calls(lambda: (fast(data()), twin(data())))


def class_with_a_registry_and_keywords(jit):
    registry = {}

    class Base(nn.Module):
        def __init_subclass__(cls, scale):
            cls.scale, registry[cls.__name__] = scale, cls

    class Layer(Base, scale=3):
        def forward(self, x):
            return x * self.scale

    fast = jit(Layer())
    yield from phases(lambda: (fast(data()), registry["Layer"] is Layer), lambda: setattr(type(fast), "scale", 5))


def quantisation_finds_a_jitted_layer(jit):
    model = nn.Sequential(jit(nn.Linear(4, 4)))
    yield from calls(lambda: model(data()))
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    yield type(quantised[0]).__module__, quantised(data())


@replays
def graph_module_that_is_edited_and_recompiled(jit):
    fast = jit(torch.fx.symbolic_trace(mlp()))

    def return_the_first_layer():
        _, first, *_, output = fast.graph.nodes
        output.args = (first,)
        fast.recompile()

    yield from phases(lambda: fast(data()), return_the_first_layer)
    yield copy.deepcopy(fast)(data()), pickle.loads(pickle.dumps(fast))(data())


@replays
def attributes_of_a_function_are_set_and_deleted(jit):
    def scaled(x, scale=2):
        return x * scale

    fast = jit(scaled)
    fast._cache = {}
    yield from phases(lambda: fast(data()), lambda: setattr(fast, "__defaults__", (3,)))
    del fast._cache
    yield hasattr(scaled, "_cache")


class Closing(nn.Module):
    __slots__ = ("scale",)

    def forward(self, x):
        return x * self.scale

    def __del__(self):
        vars(self)["is_closed"] = True


@replays
def slots_and_finaliser_are_the_originals(jit):
    model = Closing()
    model.scale = 2
    fast = jit(model)
    yield from phases(functools.partial(fast, data()), functools.partial(setattr, fast, "scale", 3))
    del fast
    gc.collect()
    yield model.scale, "is_closed" in vars(model)


@replays
def class_that_is_derived_from_the_wrappers(jit):
    fast = jit(nn.Linear(4, 3))

    class Doubled(type(fast)):
        def forward(self, x):
            return super().forward(x) * 2

    yield Doubled(4, 3)(data()), pickle.loads(pickle.dumps(type(fast))) is nn.Linear
    yield from calls(lambda: fast(data()))


@replays
def replica_that_a_module_makes_by_hand(jit):
    class Layer(nn.Linear):
        def replica(self):
            twin = type(self).__new__(type(self))
            vars(twin).update(vars(self))
            return twin

    fast = jit(Layer(4, 3))
    yield from phases(lambda: fast(data()), lambda: fast.replica().weight.data.mul_(2))
    yield fast.replica()(data())


def metaclass_that_registers_each_model(jit):
    names = []

    class Registering(type):
        def __init__(cls, name, *rest):
            super().__init__(name, *rest)
            names.append(name)

    class Model(nn.Linear, metaclass=Registering):
        pass

    fast = jit(Model(4, 3))
    yield from phases(lambda: (fast(data()), names), fast.reset_parameters)


def load_hook_outlives_the_wrapper(jit):
    layer, seen = nn.Linear(4, 3), []
    jit(layer).register_load_state_dict_pre_hook(lambda module, *_: seen.append(module is layer))
    gc.collect()
    fast = jit(layer)
    yield from phases(lambda: fast(data()), lambda: layer.load_state_dict(nn.Linear(4, 3).state_dict()))
    yield seen


@replays
def copies_of_a_callable_object_have_their_own_state(jit):
    class Counting:
        count = 0

        def __call__(self, x):
            self.count += 1
            return x * self.count

    fast = jit(Counting())
    yield from calls(lambda: fast(data()), 6)
    for twin in (copy.copy(fast), copy.deepcopy(fast)):
        yield twin(data()), twin(data()), fast(data())


def torch_compile_sees_the_original(jit):
    double, layer = jit(lambda x: x * 2), jit(nn.Linear(4, 3))
    yield from calls(lambda: layer(double(data())))
    yield torch.compile(lambda x: double(x) + 1, backend="eager", fullgraph=True)(data())
    layer.compile(backend="eager")
    yield from calls(lambda: layer(data()))


@replays_in_parts
def call_of_what_torch_compile_made(jit):
    model, function = mlp(), torch.compile(lambda x: x.sin() + 1, backend="eager")
    layer = torch.compile(nn.Linear(4, 4), backend="eager")
    fast = jit(lambda x: model(layer(function(x))))
    yield from calls(lambda: fast(data()), 8)
    layer.weight.data.mul_(2)
    yield fast(data())


@replays
def callable_object_keeps_its_protocols(jit):
    class Pipeline:
        def __init__(self):
            self.stages = [torch.sin, torch.cos]

        def __call__(self, x):
            return functools.reduce(lambda value, stage: stage(value), self.stages, x)

        def __len__(self):
            return len(self.stages)

        def __setitem__(self, at, stage):
            self.stages[at] = stage

    fast = jit(Pipeline())
    yield from calls(lambda: fast(data()))
    fast[0] = torch.tanh
    yield from calls(lambda: fast(data()))
    yield len(fast), isinstance(fast, Pipeline), len(copy.deepcopy(fast))


def implicit_class_method(jit):
    class Scaled:
        factor = 2

        @jit
        def __class_getitem__(cls, x):
            return x * cls.factor

    yield from calls(lambda: Scaled[data()])
    Scaled.factor = 3
    yield Scaled[data()]


@replays
def forward_that_was_kept_before_a_patch(jit):
    layer = nn.Linear(4, 3)
    fast = jit(layer)
    earlier = fast.forward
    yield from phases(lambda: fast.forward(data()), lambda: setattr(layer, "forward", lambda x: earlier(x) * 2))
    del fast.forward
    yield from calls(lambda: fast(data()))


@replays
def decorator_that_is_a_class_binds_in_its_own_way(jit):
    class Counted:
        def __init__(self, function):
            self.function = function

        def __get__(self, instance, owner=None):
            return functools.partial(self, instance, 1)

        def __call__(self, instance, step, x):
            instance.count += step
            return self.function(instance, x)

    class Scaler:
        count = 0

        @jit
        @Counted
        def apply(self, x):
            return x * self.count

    scaler = Scaler()
    yield from calls(lambda: scaler.apply(data()), 6)


@replays
def callable_object_whose_lookup_raises_key_errors(jit):
    class Scaler:
        def __getattr__(self, name):
            return settings[name]

        def __call__(self, x):
            return x * self.factor

    settings = {"factor": 2}
    fast = jit(Scaler())
    yield from phases(lambda: fast(data()), lambda: settings.update(factor=3))


@replays
def miss_runs_no_repr(jit):
    class Noisy:
        def __repr__(self):
            return str(torch.rand(1))

    state = types.SimpleNamespace(steps=None)
    fast = jit(lambda x: x + torch.rand(4) * (state.steps is None))
    yield from phases(lambda: fast(data()), lambda: setattr(state, "steps", [Noisy()]))


@replays
def jitted_methods_and_forwards_inside_a_jitted_call(jit):
    class Inner(nn.Linear):
        @jit
        def forward(self, x):
            return self.scaled(super().forward(x))

        @jit
        def scaled(self, x):
            return x * self.factor

    inner, head = Inner(4, 4), jit(nn.Linear(4, 3))
    inner.factor = 2
    fast = jit(lambda x: head.forward(inner(x)))
    yield from phases(lambda: fast(data()), lambda: setattr(inner, "factor", 3))


@replays
def forward_that_is_a_property(jit):
    class Switching(nn.Module):
        forward = property(lambda self: torch.sin if self.training else torch.cos)

    fast = jit(Switching())
    yield from phases(lambda: (fast.forward(data()), fast(data())), fast.eval)


@replays
def module_that_picks_its_forward_in_train(jit):
    class Switching(nn.Module):
        def noisy(self, x):
            return x + torch.rand_like(x)

        def quiet(self, x):
            return x.sin()

        forward = noisy

        def train(self, mode=True):
            self.forward = self.noisy if mode else self.quiet
            return super().train(mode)

    model = Switching()
    fast = jit(model)
    yield from phases(lambda: (fast(data()), model(data())), fast.eval, model.train)


@replays
def wrapper_has_the_code_of_the_outermost_function(jit):
    def doubles(x):
        yield x * 2

    fast = jit(functools.wraps(doubles)(lambda x: [*doubles(x)]))
    yield inspect.isgeneratorfunction(fast)
    yield from across(lambda length: fast(data(length)), SIZES)


@replays
def forward_that_is_switched_and_put_back(jit):
    class Switching(nn.Linear):
        def negated(self, x):
            return -x

    model = Switching(4, 4)
    fast = jit(model)
    usual = fast.forward
    changes = [functools.partial(setattr, fast, "forward", forward) for forward in (fast.negated, usual)]
    yield from phases(lambda: (fast(data()), model(data())), *changes)


@replays
def decorator_above_copies_the_attributes_of_the_function(jit):
    def scale(x):
        return x.sin()

    scale.factor = 3
    fast = jit(scale)

    @functools.wraps(fast)
    def outer(x):
        return fast(x) * outer.factor

    yield sorted(vars(copy.deepcopy(functools.update_wrapper(functools.partial(outer), fast))))
    yield from across(lambda length: outer(data(length)), SIZES)


@replays
def callable_object_has_its_signature_and_its_dict(jit):
    class Processor:
        def __init__(self):
            self.shift = 0

        def __call__(self, x, gain=1.0):
            return x * gain + self.shift

    fast = jit(Processor())
    yield [*inspect.signature(fast.__call__).parameters]
    yield from phases(lambda: fast(data(), gain=2.0), lambda: vars(fast).update(shift=1))


@replays
def weight_assigned_after_the_original_is_parametrised(jit):
    layer = nn.Linear(4, 4)
    fast = jit(layer)

    def reset():
        parametrizations.weight_norm(layer)
        fast.weight = torch.eye(4)

    yield from phases(lambda: fast(data()), reset)


@replays
def forward_chosen_from_methods_bound_in_the_constructor(jit):
    class Modes(nn.Module):
        def __init__(self):
            super().__init__()
            self.modes = [self.sine, self.cosine]

        def sine(self, x):
            return x.sin()

        def cosine(self, x):
            return x.cos()

        def toggle(self):
            self.forward = self.modes[self.forward == self.sine]

    model = Modes()
    fast = jit(model)
    fast.toggle()
    yield from phases(lambda: (fast(data()), model(data())), fast.toggle, model.toggle)


@replays
def wraps_applied_to_a_wrapper(jit):
    @functools.wraps(torch.nn.functional.silu)
    @jit
    def shifted(x):
        return x + 1

    for fast in (shifted, jit(lambda x: shifted(x) * 2), jit(shifted)):
        yield from calls(lambda fast=fast: (fast(data()), fast.__name__, str(inspect.signature(fast))))
        yield fast(data(3))
    yield (twin := copy.deepcopy(shifted))(data()), twin.__name__


@replays
def forward_has_the_attributes_of_its_function(jit):
    class Masked(nn.Module):
        def forward(self, x):
            return x + 1

        forward.module = "encoder"

    fast = jit(Masked())
    yield from across(lambda rows: (fast(data(rows)), getattr(fast.forward, "module", None)), SIZES)


@replays
def callable_dataclass_has_its_fields_and_equality(jit):
    @dataclasses.dataclass(frozen=True)
    class Scale:
        factor: float

        def __call__(self, x):
            return x * self.factor

    fast = jit(Scale(2.0))
    yield from across(lambda rows: fast(data(rows)), SIZES)
    yield dataclasses.asdict(fast), fast == Scale(2.0), fast != Scale(3.0), fast in {Scale(2.0)}
    yield type(fast)(3.0).factor, fast.__dataclass_params__.frozen


@replays
def wrappers_compare_as_their_originals(jit):
    class Shift:
        def __eq__(self, other):
            return type(other) is type(self)

        __lt__ = __eq__

        def __call__(self, x):
            return x + 1

    first, second = jit(Shift()), jit(Shift())
    fast = jit(lambda x: first(x) * (first == second))
    yield from across(lambda rows: (fast(data(rows)), first != second, first < second), SIZES)

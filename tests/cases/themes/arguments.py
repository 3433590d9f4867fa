"""Arguments that look alike but are not: scalars, keys, signatures, callables and aliased tensors."""

import gc
import math
import weakref

import numpy as np
import torch

from tests.cases.kit import calls, data, phases, replays, replays_in_parts, sweep, vary


@replays
def equal_numbers_of_different_types(jit):
    fast = jit(lambda x, k: (x * k, k))
    yield from sweep(lambda k: fast(data() > 0, k), 1, 1.0, True, 1 + 0j)


@replays
def equal_numbers_inside_tuples(jit):
    fast = jit(lambda x, spec: x + spec[1][0])
    yield from sweep(lambda k: fast(data() > 0, ("pad", (k,))), 0, 0.0, False)


@replays
def negative_zero(jit):
    fast = jit(lambda x, zero: (1 / (x.abs() * zero), math.copysign(1, zero)))
    yield from sweep(lambda zero: fast(data(), zero), 0.0, -0.0)


@replays
def nan_as_a_new_object_each_call(jit):
    # Each infinity is passed once, so only the NaN calls can hit the cache.
    fast = jit(lambda x, fill: x.masked_fill(x > 0, fill))
    for text in ("nan", "nan", "nan", "nan", "inf", "-inf", "nan"):
        yield fast(data(), float(text))


@replays
def index_objects(jit):
    fast = jit(lambda x, index: x[index] * 2)
    indices = slice(0, 2), slice(0, 2, 2), ..., None, 1, True, (0, 1), [0, 1], (..., 1)
    yield from sweep(lambda index: fast(data(3, 4), index), *indices)


@replays
def equal_ranges(jit):
    fast = jit(lambda x, steps: x * steps.stop + sum(steps))
    yield from sweep(lambda steps: fast(data(), steps), range(0, 5, 2), range(0, 6, 2), range(0), range(3, 3))


@replays
def dtype_and_device(jit):
    fast = jit(lambda x, where: x.to(where) + 1)
    places = torch.float64, torch.int32, torch.device("cpu"), torch.device("meta")
    yield from sweep(lambda where: fast(data(), where), *places)


@replays
def torch_size_in_and_out(jit):
    fast = jit(lambda x, size: (x.reshape(size), size, x.shape, size[:1]))
    yield from sweep(lambda size: fast(data(), size), torch.Size([4, 2]), (4, 2), [4, 2], torch.Size([8]))


@replays
def unsortable_dict_keys(jit):
    fast = jit(lambda parts: {key: part * index for index, (key, part) in enumerate(parts.items())})
    mixed = 3, "a", None, (1, "b"), torch.float32, int
    yield from sweep(lambda keys: fast({key: data() for key in keys}), mixed, mixed[::-1])


@replays
def equal_dict_keys_of_different_types(jit):
    fast = jit(lambda parts: {key: part * key for key, part in parts.items()})
    yield from sweep(lambda key: fast({key: data() > 0}), 1, 1.0, True)


@replays
def awkward_string_keys(jit):
    fast = jit(lambda parts, **more: {key + "!": part * len(key) for key, part in (parts | more).items()})
    quoting = "it's", 'say "hi"', "two\nlines", "back\\", "{brace}", "%s", "", "nul\0"
    naming = "class", "None", "args", "torch", "a.b", "0", "größe", "重み", "\ufb01", "fi"
    yield from sweep(lambda keys: fast({k: data() for k in keys}, **{k * 2: data() for k in keys}), quoting, naming)


@replays
def keyword_order(jit):
    fast = jit(lambda **parts: torch.cat(list(parts.values())))
    yield from sweep(lambda names: fast(**{name: data() + len(name) for name in names}), ("a", "bb"), ("bb", "a"))


@replays
def keywords_named_like_wrapper_parameters(jit):
    fast = jit(lambda x, /, **options: x * sum(map(ord, "".join(options))))
    yield from sweep(lambda name: fast(data(), **{name: 1}), "fn", "self", "args", "kwargs", "x", "class")


def numpy_array_mutated_between_calls(jit):
    weights = np.ones(4, dtype=np.float32)
    fast = jit(lambda x, w: x * torch.tensor(w) + float(w[0]))
    yield from phases(lambda: fast(data(), weights), lambda: weights.fill(3), lambda: weights.fill(1))


@replays
def numpy_scalars(jit):
    fast = jit(lambda x, k: (x * k, k))
    scalars = np.float32(2), np.float32(3), np.float64(2), np.int64(2), 2.0
    yield from sweep(lambda k: fast(data(dtype=torch.int32), k), *scalars)


def short_lived_lambdas(jit):
    # The lambdas share their code, and often the address of the one just freed.
    fast = jit(lambda x, op: op(x))
    yield from sweep(lambda k: fast(data(), lambda x: x * k), 2, 3, 4)


@replays
def same_tensor_twice_then_distinct(jit):
    fast = jit(lambda a, b: a * 2 - b + (a is b))

    def call(same):
        a = data()
        return fast(a, a if same else data() + 1)

    yield from sweep(call, True, False)


@replays
def overlapping_views(jit):
    fast = jit(lambda a, b: a.mul_(3) + b)

    def call(start):
        base = data(12)
        return fast(base[:5], data(5) if start is None else base[start : start + 5]), base

    yield from sweep(call, None, 6, 3, 1)


def object_whose_special_methods_raise(jit):
    class Touchy:
        def __init__(self, scale):
            self.scale = scale

        def refuse(self, *_):
            raise RuntimeError("not to be inspected")

        __repr__ = __eq__ = __hash__ = __bool__ = __len__ = __iter__ = __reduce_ex__ = refuse

    fast = jit(lambda x, options: x * options.scale)
    yield from sweep(lambda options: fast(data(), options), Touchy(2), Touchy(3))


@replays
def inputs_and_outputs_are_freed(jit):
    fast, refs = jit(lambda batch: batch["x"].sin() * 2), []

    def call():
        x = data()
        out = fast({"x": x})
        refs.extend((weakref.ref(x), weakref.ref(out)))
        return out.clone()

    yield from calls(call, 5)
    gc.collect()
    yield [ref() is None for ref in refs]


@replays
def operator_that_is_passed_in(jit):
    fast = jit(lambda x, activation: activation(x))
    functional = torch.nn.functional
    yield from sweep(lambda each: fast(data(), each), functional.relu, functional.silu, torch.tanh, lambda x: x * 2)


@replays_in_parts
def like_layers_with_other_activations(jit):
    layers = [torch.nn.TransformerEncoderLayer(4, 1, 8, 0.0, name) for name in ("relu", "gelu", "relu", "gelu")]

    def stack(x):
        print(end="")
        return [layer(x) for layer in layers]

    fast = jit(stack)
    yield from sweep(lambda rows: fast(data(rows, 4)), 2, 3)


def nested_tensor_in_place_of_a_dense_one(jit):
    fast = jit(lambda x: x * 2)
    yield from calls(lambda: fast(data(2, 2, 4)))
    yield from calls(lambda: fast(torch.nested.nested_tensor([data(1, 4), data(2, 4)])).unbind())


def instance_of_a_class_that_cannot_be_hashed(jit):
    class Comparing(type):
        def __eq__(cls, other):
            return cls is other

    class Config(metaclass=Comparing):
        scale = 2

    config = Config()
    fast = jit(lambda x: x * config.scale)
    yield from vary(lambda: fast(data()), Config, "scale", 3)


@replays_in_parts
def part_with_hundreds_of_positional_arguments(jit):
    def total(*tensors):
        return torch.stack(tensors).sum(0)

    def report(tensors):
        print(end="")
        return total(*tensors)

    fast = jit(report)
    yield from sweep(lambda last: fast([*(data() for _ in range(299)), data() * last]), 1, 100)


def default_tuple_as_a_sentinel(jit):
    default = (224, 224)
    fast = jit(lambda x, size=default: x * (0 if size is default else size[0]))
    for size in ((1, 2), (3, 4), default, default):
        yield fast(data(), size)

"""Runs one real call, and lists where it does something that tracer believes it cannot."""

import contextlib

import torch

from tests.operators.kit import Formulas, map_leaves, step_of, tensors_in, value_of
from tracer import torch_private
from tracer.trace import operators
from tracer.trace.ir import Value


# What a trace can hold. The sweep's other samples are sparse, nested or quantised.
def is_plain(tensor):
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def storage(tensor):
    return tensor.untyped_storage()._cdata


def layout(tensor):
    return tensor.shape, tensor.stride(), tensor.storage_offset(), storage(tensor)


def same(a, b):
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def attempt(target, args, kwargs, change):
    """The arguments with each leaf changed, and the tensors that the call then gives; None if it raises."""
    with contextlib.suppress(Exception):
        args, kwargs = map_leaves(change, (args, kwargs))
        return tensors_in(target(*args, **kwargs))


def audit_effects(target, args, kwargs):
    """Makes the call. Returns its result, its step and the faults found."""
    call, values = step_of(target, *args, **kwargs)
    tensors = tensors_in((args, kwargs))
    before = [(each.detach().clone(), layout(each), torch_private.version_of(each)) for each in tensors]
    written = {storage(each) for each in tensors_in(operators.written_arguments(target, args, kwargs))}
    random_state = torch.get_rng_state()
    result = target(*args, **kwargs)
    faults = set()
    if not torch.equal(random_state, torch.get_rng_state()) and not operators.draws_random(call):
        faults.add("draws")
    for tensor, (content, placed, version) in zip(tensors, before, strict=True):
        has_moved = layout(tensor) != placed
        if has_moved and not operators.may_reshape(call):
            faults.add("reshapes")
        if has_moved or torch_private.version_of(tensor) != version or not same(tensor, content):
            if placed[-1] not in written:
                faults.add("writes")
    made = [each for each in tensors_in(result) if is_plain(each)]
    call.result = tuple(map(value_of, made))
    aliased = {storage(each) for each in tensors if values[id(each)] in operators.may_alias(call)}
    if {*map(storage, made)} & {*map(storage, tensors)} - aliased:
        faults.add("aliases")
    if any(id(each) in values for each in made) and not operators.may_return_an_argument(call):
        faults.add("returns an argument")
    if operators.is_fresh(call) and len({*map(storage, made)}) < len(made):
        faults.add("results alias each other")
    return result, call, faults


def audit_purity(target, args, kwargs, call, result):
    if not operators.is_pure(call):
        return set()
    pairs = zip(tensors_in(result), tensors_in(target(*args, **kwargs)), strict=True)
    return set() if all(same(a, b) for a, b in pairs if is_plain(a)) else {"is not repeatable"}


def audit_values(target, args, kwargs, call):
    """Other values in the same tensors must give the same sizes."""
    if not operators.sizes_ignore_values(call):
        return set()
    shapes = [value.tensor.shape for value in call.outputs()]
    for fill in (torch.zeros_like, torch.ones_like):
        found = attempt(target, args, kwargs, lambda leaf, fill=fill: fill(leaf) if torch.is_tensor(leaf) else leaf)
        if found is not None and all(map(is_plain, found)) and [each.shape for each in found] != shapes:
            return {"sizes follow values"}
    return set()


def audit_sizes(target, args, kwargs, call):
    """Each size varies by itself, and then with all that are equal to it. Returns the faults and the sizes checked."""
    tensors = list({id(each): each for each in tensors_in((args, kwargs))}.values())
    fresh, values = step_of(target, *args, **kwargs)
    fresh.result = call.result
    sizes = {values[id(each)]: tuple(Value("size", number=size) for size in each.shape) for each in tensors}
    symbols = [size for shape in sizes.values() for size in shape]
    formulas = Formulas()
    inferred = formulas.infer(fresh, sizes.__getitem__)
    equals = [[each for each in symbols if each.number == number] for number in {each.number for each in symbols}]
    faults, checked = set(), 0
    for group in [*([each] for each in symbols[:6]), *(group for group in equals if len(group) > 1)]:
        for number in {0, 1, group[0].number + 1} - {group[0].number}:
            numbers = {each: number if each in group else each.number for each in symbols}
            resized = {
                id(each): each.new_zeros([numbers[size] for size in sizes[values[id(each)]]]) for each in tensors
            }
            others = map_leaves(lambda leaf, resized=resized: resized.get(id(leaf), leaf), (args, kwargs))
            try:
                _, other, effects = audit_effects(target, *others)
            except Exception:
                continue
            faults |= effects
            shapes = [value.tensor.shape for value in other.outputs()]
            if len(shapes) != len(call.outputs()):
                continue
            if operators.keeps_rank(call) and [*map(len, shapes)] != [len(v.tensor.shape) for v in call.outputs()]:
                faults.add("changes rank")
            elif inferred and formulas.hold(numbers):
                for shape, expected in zip(shapes, inferred, strict=True):
                    pairs = [pair for pair in zip(shape, expected, strict=False) if pair[1] is not None]
                    checked += len(pairs)
                    if len(shape) != len(expected) or any(n != formulas.evaluate(size, numbers) for n, size in pairs):
                        faults.add("size rule")
    return faults, checked

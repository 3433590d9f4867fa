"""Objects that are one on some calls and two on others, and objects that the program holds by two names."""

import functools
import operator
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.cases.kit import SIZES, across, calls, data, phases, replays, sweep


class Node:
    pass


@replays
def keys_of_a_memo_in_the_state(jit):
    memo, one, other = {}, Node(), Node()

    def visit(x, first, second):
        memo[first] = 2
        found = memo.get(second, 3)
        del memo[first]
        return x * found

    fast = jit(visit)
    yield from calls(lambda: fast(data(), Node(), Node()), eager=True)
    yield from sweep(lambda second: fast(data(), one, second), other, one)


def id_of_an_argument_among_stored_ids(jit):
    weights = [data() for _ in range(3)]
    frozen = frozenset({id(weights[1])})
    fast = jit(lambda weight: weight if id(weight) in frozen else weight * 2)
    yield from sweep(fast, *weights)


def argument_that_is_the_tensor_it_writes_to(jit):
    count = torch.zeros(1)

    def step(seen):
        count.add_(1)
        return seen * 2 if seen[0] > 0.5 else seen - 1

    fast = jit(step)
    yield from sweep(lambda seen: (count.zero_(), fast(seen))[1], torch.zeros(1), count)


def contiguous_by_identity_and_requires_grad(jit):
    def look(x):
        with torch.no_grad():
            flat = x.flatten()
        return len({id(x), id(x.contiguous())}), flat.requires_grad

    fast = jit(look)
    for transposed in (True, False):
        for rows in SIZES[:6]:
            yield fast((data(4, rows).T if transposed else data(rows, 4)).requires_grad_())


@replays
def dict_that_was_taken_before_its_owner_was_stored(jit):
    state = SimpleNamespace()

    def build(x):
        node, bound = Node(), functools.partial(torch.add, alpha=2)
        attributes = vars(node)
        state.node, state.bound = node, bound
        attributes["late"], bound.keywords["alpha"] = x + 1, 3

    fast = jit(build)
    yield from phases(lambda: (fast(data()), vars(state.node), state.bound.keywords))
    yield from calls(lambda: (fast(data(3)), vars(state.node)))


def arrays_that_the_call_made(jit):
    def transposed(x):
        return x + 1, torch.from_numpy(np.ones((2, 3)).T).is_contiguous()

    def shared(x):
        array = np.zeros(4, "f")
        first, second = torch.from_numpy(array), torch.from_numpy(array)
        second.add_(x.sum())
        return first * 1

    for fast in map(jit, (transposed, shared)):
        yield from sweep(lambda rows, fast=fast: fast(data(rows)), 2, 3)


@replays
def name_of_an_attrgetter_that_varies(jit):
    config = SimpleNamespace(a=1.0, b=2.0, c=3.0)
    fast = jit(lambda x, name: x * operator.attrgetter(name)(config))
    yield from sweep(lambda name: fast(data(), name), "a", "b", "c")


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


@replays
def tensor_that_only_passes_through_a_function(jit):
    def mean(x):
        passed = Reversal.apply(x)
        return passed.sum(0) / passed.shape[0]

    fast = jit(mean)
    yield from across(lambda rows: fast(data(rows, 4)), SIZES)


def state_that_a_checkpoint_returns(jit):
    total = torch.zeros(3)

    def step(x):
        checkpoint(lambda _: total, x, use_reentrant=False).add_(1)
        return x if x.sum() > 0 else -x

    fast = jit(step)
    yield from sweep(lambda sign: (fast(sign * torch.ones(2)), total), 1, -1)


def writes_that_are_taken_back_whole(jit):
    def product(x):
        x.addbmm_(torch.ones(1, 2, 2), torch.ones(1, 2, 2))
        return x if x.sum() > 0 else -x

    def real_part(x):
        x.real = x.real + 2
        return x if x.real.sum() > 0 else -x

    for function, dtype in ((product, torch.float32), (real_part, torch.complex64)):
        fast = jit(function)
        yield from sweep(lambda start, f=fast, dtype=dtype: f(torch.full((2, 2), start, dtype=dtype)), 1, -9)


def gradient_that_is_cleared_and_set(jit):
    def swap(weight, grad):
        weight.grad = None
        weight.grad = grad
        return 1 if weight.grad.sum() > 0 and grad.sum() > 0 else 2

    fast, weight = jit(swap), data(grad=True)
    yield from sweep(lambda sign: (fast(weight, sign * torch.ones(2, 4)), weight.grad), 1, -1)


class Doubling(torch.nn.Parameter):
    def __getitem__(self, index):
        return super().__getitem__(index) * 2

    def softmax(self, dim):
        return super().softmax(dim) * 3

    def __mul__(self, other):
        return super().mul(other) + 1


@replays
def override_that_calls_the_method_it_hides(jit):
    weight = Doubling(data(), requires_grad=False)
    fast = jit(lambda x: (weight[0] + x, weight * x, F.softmax(weight, 0)))
    yield from sweep(lambda rows: fast(data(rows, 1, 4)), 2, 3)


def writes_that_resize_or_overlap(jit):
    def resized(x, buffer):
        total = buffer.sum()
        torch.neg(x, out=buffer.resize_(0))
        return total if buffer.sum() > 0 else -total

    def by_narrow_index(x, buffer):
        buffer.index_add_(0, torch.tensor([0], dtype=torch.int32), x[:1])
        return buffer * 2 if buffer.sum() > 0 else -buffer

    def through_data(x, buffer):
        own = torch.zeros(3)
        own.data = buffer
        own.add_(x)
        return buffer * 2 if buffer.sum() > 0 else -buffer

    for fast in map(jit, (resized, by_narrow_index, through_data)):
        yield from sweep(lambda level, fast=fast: fast(torch.full((3,), level), torch.ones(3)), 1.0, -9.0)


def class_of_a_copy_that_may_be_its_source(jit):
    fast = jit(lambda weight: (type(weight.contiguous()).__name__, weight + 1))
    for transposed in (True, False):
        for rows in SIZES[:6]:
            yield fast(torch.nn.Parameter(data(4, rows).T if transposed else data(rows, 4)))


class Unwrapping(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__eq__:
            return "compared"
        return function(*(arg.as_subclass(torch.Tensor) if type(arg) is cls else arg for arg in args), **kwargs or {})


@replays
def subclass_that_unwraps_itself(jit):
    fast = jit(lambda x: (x * 2, x.as_subclass(torch.Tensor) + 1, x == 1))
    yield from sweep(lambda rows: fast(data(rows).as_subclass(Unwrapping)), 2, 3)


@replays
def write_that_gives_a_view_a_history(jit):
    weight = torch.ones(3, requires_grad=True)

    def scale(x, other):
        x.mul_(weight)
        return other.requires_grad, other * 2

    def call(is_view):
        x = data(3)
        return fast(x, x[:] if is_view else data(3))

    fast = jit(scale)
    yield from sweep(call, False)
    yield call(True)


@replays
def array_that_is_handed_to_torch(jit):
    fast = jit(lambda x, array: x * torch.from_numpy(array))
    yield from sweep(lambda level: fast(data(3), np.full(3, level, np.float32)), 1.0, 2.0)


@replays
def tuple_of_varying_numbers_keeps_its_identity(jit):
    state = SimpleNamespace(size=None)

    @jit
    def keep(x, size):
        state.size = size
        return x * size[0], size

    def call(n):
        size = (n, n + 1)
        result, returned = keep(data(), size)
        return result, returned is size, state.size is size

    yield from across(call, SIZES)


def keyword_default_edited_before_a_checkpoint(jit):
    def block(x, *, scale=1.0):
        return x.sin() * scale

    @jit
    def twice(x, scale):
        first = block(x)
        block.__kwdefaults__["scale"] = scale
        second = checkpoint(block, first.detach(), use_reentrant=False)
        block.__kwdefaults__["scale"] = 1.0
        return second

    yield from sweep(lambda scale: twice(data(), scale), 3.0, 4.0)


@replays
def tensor_that_a_chained_call_keeps(jit):
    kept = SimpleNamespace(tensor=None)

    def keep(tensor):
        kept.tensor = tensor
        return tensor

    def by_a_method(x):
        x.t().keep().contiguous().add_(1)
        return kept.tensor + 0

    def by_a_dict(x):
        table = defaultdict(x.t)
        table[0].contiguous().add_(1)
        return table[0] + 0

    torch.Tensor.keep = keep
    for fast in (jit(by_a_method), jit(by_a_dict)):
        yield from across(lambda rows, fast=fast: fast(data(rows, 3).t()), range(2, 8))
        yield from calls(lambda fast=fast: fast(data(3, 5)))


@replays
def check_on_a_sparse_product_after_a_write(jit):
    edges, steps = torch.eye(2).to_sparse(), torch.zeros(())

    @jit
    def fast(x):
        steps.add_(1)
        return hidden if (hidden := edges @ x).isfinite().all() else x

    yield from calls(lambda: (fast(data()), steps))

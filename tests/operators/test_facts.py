"""What tracer believes of single calls, however their arguments are spelled."""

import itertools
import math
import operator
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from tests.operators import audit
from tests.operators.kit import step_of, value_of
from tracer.trace import Trace, numbers, operators, tidy
from tracer.trace.ir import Call, Value

aten = torch.ops.aten
x, mean, var, weight = torch.randn(2, 3, 4), torch.zeros(3), torch.ones(3), torch.randn(5, 4)
ids = torch.tensor([[0, 1]])
count, rate = Value("count", number=2), Value("rate", number=0.0)


def step(target, *args, **kwargs):
    return step_of(target, *args, **kwargs)[0]


@torch.no_grad()
def relu(x):
    print(x)


@pytest.mark.parametrize(
    "target",
    [
        *(torch.atan, F.linear, F.relu, F.max_pool2d, F.sigmoid, F.threshold, torch.linalg.svd, torch.fft.rfft),
        *(torch.special.erfcx, torch.einsum, torch.unique, torch.meshgrid, torch.svd_lowrank, torch.tensor),
        *(Tensor.add, Tensor.__add__, Tensor.__iadd__, Tensor.__rsub__, Tensor.__pow__, Tensor.__ipow__, Tensor.float),
        *(Tensor.__getitem__, Tensor.__setitem__, Tensor.__len__, Tensor.split, Tensor.item, Tensor.size, Tensor.dim),
        *(torch._foreach_add_, torch._fused_adam_, torch._VF.lstm, torch.as_tensor, aten.add, aten.add_.Tensor),
        *(torch.ops.prims.sin, torch.ops.quantized.add),
    ],
    ids=lambda target: target.__name__,
)
def test_operators(target):
    assert operators.is_operator(target)


def test_what_has_other_effects_is_no_operator():
    library = torch.library.Library("test_facts", "DEF")
    library.define("sin(Tensor x) -> Tensor")
    others = [
        *(Tensor.backward, Tensor.register_hook, Tensor.apply_, Tensor.map_, Tensor.numpy, Tensor.data_ptr),
        *(Tensor.untyped_storage, Tensor.share_memory_, Tensor.retain_grad, Tensor.__repr__, Tensor.__iter__),
        *(torch.manual_seed, torch._print, aten._print, aten.manual_seed, aten.add.int, torch.from_file, torch.save),
        *(torch.set_num_threads, torch.from_numpy, torch.lobpcg, F.triplet_margin_with_distance_loss, torch.Tensor),
        *(torch.distributed.all_reduce, torch.nn.init.normal_, torch.autograd.grad, torch.ops.test_facts.sin),
        *(x.add, relu, print, math.sin, getattr, [], torch.nn.ReLU()),
    ]
    assert [target for target in others if operators.is_operator(target)] == []
    assert not any(
        operators.is_pure(Call(target, (value_of(x),))) for target in others if target not in (math.sin, getattr)
    )
    assert operators.name_of(Call(relu)) == ""


@pytest.mark.parametrize(
    ("written", "target", "args", "kwargs"),
    [
        ([], F.relu, (x,), {}),
        ([x], F.relu, (x, True), {}),
        ([x], F.relu, (), {"inplace": True, "input": x}),
        ([x], torch.relu_, (), {"input": x}),
        ([x], aten.relu_, (), {"self": x}),
        ([x], Tensor.__ifloordiv__, (x, 2), {}),
        ([x], Tensor.__setitem__, (x, 0, 1.0), {}),
        ([x], F.dropout, (x, 0.5, True, True), {}),
        ([], F.dropout, (x, 0.5, False, True), {}),
        ([mean], torch.neg, (var,), {"out": mean}),
        ([x], F.normalize, (x + 1, 2.0, 1, 1e-12, x), {}),
        ([[mean, var]], torch._foreach_mul_, ([mean, var], 1.0), {}),
        ([], F.batch_norm, (x, mean, var), {}),
        ([], F.batch_norm, (x, None, None), {"training": True}),
        ([mean, var], F.batch_norm, (x, mean, var, None, None, True), {}),
        ([mean, var], aten.batch_norm, (x, None, None, mean, var, True, 0.1, 1e-5, False), {}),
        ([], torch.native_batch_norm, (x, None, None, mean, var, False, 0.1, 1e-5), {}),
        ([mean, var], F.instance_norm, (x, mean, var), {}),
        ([mean, var], torch.batch_norm_update_stats, (x, mean, var, 0.1), {}),
        ([], F.embedding, (ids, weight), {}),
        ([weight], F.embedding, (ids, weight, None, 0.5), {}),
        ([weight], F.embedding_bag, (ids,), {"weight": weight, "max_norm": 0.5}),
        ([], torch.sort, (x,), {}),
    ],
)
def test_writes(written, target, args, kwargs):
    def identities(nest):
        return [identities(item) if type(item) is list else id(item) for item in nest]

    assert identities(operators.written_arguments(target, args, kwargs)) == identities(written)
    assert not audit.audit_effects(target, args, kwargs)[2]


def recurrent(dropout, train, *packed):
    return step(torch.lstm, x, *packed, (x, x), [weight] * 4, True, 2, dropout, train, True, *[False] * (not packed))


def test_draws():
    drawing = [
        *(step(F.dropout, x), step(F.dropout, x, rate), step(F.dropout1d, x, 0.1), step(F.rrelu, x, training=True)),
        *(step(F.gumbel_softmax, x), step(F.fractional_max_pool2d, x, 2, 1), step(torch.svd_lowrank, x)),
        *(step(torch.bernoulli, x, 0.0), step(torch.native_dropout, x, 0.0, True), step(aten.rand.default, [1])),
        *(step(F.scaled_dot_product_attention, x, x, x, None, 0.1), step(torch.ops.prims.uniform, [1])),
        *(recurrent(0.5, True), recurrent(0.5, True, ids), step(Tensor.normal_, x)),
        step(F.multi_head_attention_forward, x, x, x, dropout_p=0.1),
    ]
    settled = [
        *(step(F.dropout, x, 0.1, False), step(F.dropout, x, p=0), step(F.alpha_dropout, x), step(F.rrelu, x)),
        *(step(torch.dropout, x, 0.5, train=False), step(F.scaled_dot_product_attention, x, x, x), step(torch.sin, x)),
        *(recurrent(0.5, False), recurrent(0.0, True), recurrent(0.5, False, ids), recurrent(0.0, True, ids)),
        step(F.multi_head_attention_forward, x, x, x, dropout_p=0.1, training=False),
        step(F.fractional_max_pool2d, x, 2, 1, _random_samples=x),
    ]
    assert all(map(operators.draws_random, drawing)) and not any(map(operators.is_pure, drawing))
    assert not any(map(operators.draws_random, settled)) and all(map(operators.is_pure, settled))


def test_every_overload_is_read_as_its_schema_says():
    seen = 0
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or not operators.is_operator(
            target := getattr(getattr(aten, name), overload or "default")
        ):
            continue
        seen += 1
        given = {formal.name: value_of(x) if "Tensor" in str(formal.type) else 1 for formal in target._schema.arguments}
        call = Call(target, (), given)
        call.writes = tuple(operators.written_arguments(target, (), given))
        assert {given[formal.name] for formal in target._schema.arguments if formal.is_write} <= {*call.writes}, target
        if torch.Tag.nondeterministic_seeded in target.tags:
            assert operators.draws_random(call), target
        if any(result.alias_info for result in target._schema.returns):
            assert not operators.is_fresh(call), target
        if torch.Tag.inplace_view in target.tags or torch.Tag.out in target.tags:
            assert operators.may_reshape(call), target
    assert seen > 2500


def test_pointwise_operators():
    for target in (
        torch.atan,
        torch.arctan,
        Tensor.__xor__,
        torch.special.expit,
        torch.special.i1,
        F.softsign,
        aten.erf,
    ):
        call = step(target, x)
        assert operators.name_of(call) in operators.ELEMENTWISE
        assert operators.is_pure(call) and operators.is_fresh(call) and operators.sizes_ignore_values(call)
    assert not any(name in operators.ELEMENTWISE for name in ("add_", "equal", "max", "rrelu", "positive", "sum", ""))


def test_memory():
    for call in (step(Tensor.contiguous, x), step(Tensor.to, x, ids), step(torch.flatten, x), step(F.dropout, x)):
        assert operators.may_return_an_argument(call) and operators.may_alias(call) == [call.args[0]]
    for call in (step(Tensor.view, x, -1), step(Tensor.__getitem__, x, ids), step(getattr, x, "data")):
        assert not operators.may_return_an_argument(call) and operators.may_alias(call) == [call.args[0]]
    assert not operators.may_return_an_argument(step(torch.clone, x))
    assert not operators.is_pure(step(torch.empty_like, x))


def test_values_that_may_be_rejected():
    def rejects(target, *args):
        call = step(target, *args)
        call.result = value_of(target(*args))
        return operators.may_reject_values(call)

    assert rejects(torch.take, x, ids) and rejects(F.embedding, ids, weight) and rejects(Tensor.__mod__, ids, ids + 1)
    assert (
        rejects(F.nll_loss, x[:, 0], ids[0]) and rejects(aten.index, x, [ids]) and rejects(Tensor.__getitem__, x, ids)
    )
    assert not (rejects(torch.div, ids, ids) or rejects(F.mse_loss, x, x) or rejects(Tensor.__getitem__, ids, 0))


def test_sizes_and_ranks():
    two, mask = torch.tensor(2), x > 0
    following = [
        *(
            step(torch.where, mask),
            step(Tensor.__getitem__, x, mask),
            step(aten.index, x, [mask]),
            step(torch.unique, x),
        ),
        *(step(Tensor.view, x, two, -1), step(torch.zeros, (two,)), step(torch.arange, two), step(F.one_hot, ids)),
        *(step(torch.repeat_interleave, ids), step(Tensor.repeat_interleave, x, two), step(torch.topk, x, k=two)),
        *(step(torch.tensor_split, x, ids), step(torch.max, x, two, True), step(F.pad, x, (two, 0))),
        *(step(Tensor.__getitem__, x, slice(two)), step(F.interpolate, x, size=two), step(Tensor.resize_, x, two)),
    ]
    ignoring = [
        *(step(torch.where, mask, x, x), step(Tensor.__getitem__, x, ids), step(Tensor.view, x, count, -1)),
        *(step(F.one_hot, ids, 3), step(Tensor.repeat_interleave, x, repeats=2), step(torch.einsum, "i,i", var, var)),
        *(step(F.layer_norm, x, (4,), weight=var), step(torch.cat, tensors=[x, x]), step(F.cross_entropy, x, ids)),
    ]
    assert [call.target for call in following if operators.sizes_ignore_values(call)] == []
    assert [call.target for call in ignoring if not operators.sizes_ignore_values(call)] == []
    assert operators.keeps_rank(step(torch.flatten, x, 1)) and operators.keeps_rank(step(torch.sum, x, count))
    assert not any(map(operators.keeps_rank, (step(torch.flatten, x, count), step(torch.squeeze, x, 0))))


def test_arithmetic_that_is_said_not_to_raise_does_not():
    samples = {int: (0, -1, 3, 10**400), float: (0.0, -1.5, 1e308, math.inf, math.nan), bool: (False, True)}
    operands = [*(Value("number", number=kind(1)) for kind in samples), 0, 2, -3, 0.5]
    safe = 0
    for target, arity in itertools.product(operators.NUMBER_FUNCTIONS, (1, 2)):
        for args in itertools.product(operands, repeat=arity):
            try:
                target(*(each.number if type(each) is Value else each for each in args))
            except (TypeError, ValueError, ArithmeticError):
                continue  # It could not have been recorded.
            if numbers.cannot_raise(Call(target, args)):
                safe += 1
                choices = [samples[type(each.number)] if type(each) is Value else (each,) for each in args]
                for chosen in itertools.product(*choices):
                    target(*chosen)
    assert safe > 100


def test_only_unused_arithmetic_that_cannot_raise_is_dropped():
    kept = [(operator.truediv, 1, count), (math.sqrt, count), (int, rate), (operator.lshift, 1, count)]
    dropped = [(operator.floordiv, count, 2), (max, count, rate), (operator.mul, count, count), (operator.not_, rate)]
    steps = [Call(target, tuple(args), result=Value("unused")) for target, *args in kept + dropped]
    trace = Trace(name="f", inputs=[count, rate], state={}, steps=steps, write_back=[], result=None)
    assert tidy.drop_unused_numbers(trace).steps == steps[: len(kept)]


def test_asking_imports_nothing_heavy():
    program = (
        "import sys, torch; from tracer.trace import operators, sizes;"
        "assert all(map(operators.is_operator, (torch.add, torch.nn.functional.max_pool2d, torch.ops.aten.sin)));"
        "assert not {'sympy', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

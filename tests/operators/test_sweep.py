"""Torch's own samples of its operators and modules, against what tracer believes of each call that they make.

A bounded sample by default; SWEEP_SAMPLES=1000 takes them all.
"""

import itertools
import os
import random
import traceback

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tracer
from tests.operators import audit
from tests.operators.kit import map_leaves, tensors_in
from tracer.trace import operators

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SAMPLES = int(os.environ.get("SWEEP_SAMPLES", 2))
# These do not check their arguments, and crash on some that are wrong.
UNCHECKED = """
    _batch_norm_with_update _native_batch_norm_legit _scaled_dot_product_flash_attention_for_cpu embedding_bag gru lstm
    lu_unpack native_batch_norm rnn_relu rnn_tanh segment_reduce
""".split()


class Sweep:
    """Audits the calls that some code makes, as Python spells them and as ATen's overloads."""

    def __init__(self):
        self.faults = {}
        self.calls = self.sizes_checked = 0
        self.targets = set()

    def run(self, function):
        for mode in (Functions, Overloads):
            try:
                with mode(self):
                    function()
            except Exception as error:  # Not every form of an operator takes every sample.
                frames = traceback.extract_tb(error.__traceback__)
                if ours := [frame for frame in frames if frame.filename.startswith(tracer.__path__[0] + os.sep)]:
                    self.faults[ours[-1].name, "raises"] = repr(error)

    def call(self, target, args, kwargs, vary):
        if not operators.is_operator(target) or not all(map(audit.is_plain, tensors_in((args, kwargs)))):
            return target(*args, **kwargs)
        result, call, faults = audit.audit_effects(target, args, kwargs)
        self.targets.add(target)
        self.calls += 1
        faults |= audit.audit_purity(target, args, kwargs, call, result)
        if vary and call.outputs() and not operators.may_reshape(call) and operators.name_of(call) not in UNCHECKED:
            faults |= audit.audit_values(target, args, kwargs, call)
            more, checked = audit.audit_sizes(target, args, kwargs, call)
            faults |= more
            self.sizes_checked += checked
        for fault in faults:
            shown = map_leaves(lambda leaf: leaf.shape if torch.is_tensor(leaf) else leaf, (args, kwargs))
            self.faults.setdefault((operators.name_of(call), fault), shown)
        return result


class Functions(TorchFunctionMode):
    def __init__(self, sweep):
        self.sweep = sweep

    def __torch_function__(self, target, types, args=(), kwargs=None):
        return self.sweep.call(target, args, kwargs or {}, vary=True)


class Overloads(TorchDispatchMode):
    def __init__(self, sweep):
        super().__init__()
        self.sweep = sweep

    def __torch_dispatch__(self, target, types, args=(), kwargs=None):
        if any(each.is_conj() or each.is_neg() for each in tensors_in(args)):
            return target(*args, **kwargs or {})  # At this level the audit's own copies would ignore those bits.
        # Kernels that Python does not expose trust their callers, and may crash on other sizes or values.
        return self.sweep.call(target, args, kwargs or {}, vary=False)


def some(samples):
    samples = list(itertools.islice(samples, SAMPLES * 5))
    return random.Random(0).sample(samples, min(SAMPLES, len(samples)))


def copy_of(leaf):
    return leaf.clone() if torch.is_tensor(leaf) else leaf


def sweep_operator(sweep, info):
    supported = info.supported_dtypes("cpu")
    dtypes = [dtype for dtype in (torch.float32, torch.int64, torch.complex64, torch.bool) if dtype in supported]
    forms = [info.op, info.method_variant, info.inplace_variant, *(alias.op for alias in info.aliases)]
    for dtype in dtypes[: 1 if SAMPLES < 10 else 4]:
        for sample in some(info.sample_inputs("cpu", dtype)):
            for form in filter(None, forms):
                first = map_leaves(copy_of, sample.input) if form is info.inplace_variant else sample.input
                sweep.run(lambda: form(first, *sample.args, **sample.kwargs))  # noqa: B023


def sweep_module(sweep, info):
    for training in (False, True):
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": training}
        for sample in some(info.module_inputs_func(info, **options)):
            if given := sample.forward_input:
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                sweep.run(lambda: module.train(training)(*given.args, **given.kwargs))  # noqa: B023


def test_samples_of_operators():
    from torch.testing._internal import common_methods_invocations as tables

    sweep = Sweep()
    for info in (*tables.op_db, *tables.foreach_unary_op_db, *tables.foreach_binary_op_db):
        sweep_operator(sweep, info)
    assert not sweep.faults
    assert len(sweep.targets) > 1000 and sweep.sizes_checked > 1000


def test_samples_of_modules():
    from torch.testing._internal.common_modules import module_db

    sweep = Sweep()
    for info in module_db:
        sweep_module(sweep, info)
    assert not sweep.faults
    assert len(sweep.targets) > 100 and sweep.calls > 1000

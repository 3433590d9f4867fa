"""What the recorder and the guards assume about torch's private names. The backends' are tested beside them."""

import sys

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tracer import torch_private
from tracer.frontend.guards.stamps import expose_attribute_writes


def frames_of(call):
    """The frames that `call()` enters, each with a copy of its locals."""
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append((frame, dict(frame.f_locals))))
    try:
        call()
    finally:
        sys.setprofile(None)
    return entered


@pytest.mark.parametrize(
    "edit", [lambda d: d.update(a=2), lambda d: d.update(b=1), lambda d: d.pop("a"), lambda d: d.clear()]
)
def test_every_edit_of_a_dict_changes_its_version(edit):
    tables = [{"a": 1} for _ in range(70)]
    version, check = torch_private.dict_version(tables[-1]), torch_private.versions_check(tables)
    assert check() and torch_private.dict_version(tables[-1]) == version
    edit(tables[-1])
    assert not check() and torch_private.dict_version(tables[-1]) != version


def test_setting_an_attribute_changes_the_version_even_in_specialised_code():
    class Plain:
        def set(self, value):
            self.value = value

    thing = Plain()
    namespace = vars(thing)
    expose_attribute_writes(thing)
    for value in range(2000):
        version = torch_private.dict_version(namespace)
        thing.set(value)
        assert torch_private.dict_version(namespace) != version


@pytest.mark.parametrize(("name", "value"), [("__class__", nn.Tanh), ("__dict__", None)])
def test_identities_check(name, value):
    modules = [nn.ReLU() for _ in range(40)]
    namespace, check = vars(modules[-1]), torch_private.identities_check(modules)
    modules[-1].inplace = True
    assert check()
    object.__setattr__(modules[-1], name, value or dict(namespace))
    assert not check()


@pytest.mark.parametrize(
    "context",
    [torch.no_grad, lambda: torch.autocast("cpu"), torch._C.DisableTorchFunction],
    ids=["grad", "autocast", "torch-function"],
)
def test_global_state_guard_sees(context):
    guard = torch_private.GlobalStateGuard()
    with context():
        assert not guard.check()
    assert guard.check()


@pytest.mark.parametrize(
    ("change", "new", "old"),
    [
        (torch.set_default_dtype, torch.float64, torch.float32),
        (torch.use_deterministic_algorithms, True, False),
    ],
)
def test_global_state_guard_sees_lasting_settings(change, new, old):
    guard = torch_private.GlobalStateGuard()
    change(new)
    try:
        assert not guard.check()
    finally:
        change(old)


class PassOn(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def test_tensor_guards():
    x, y = torch.ones(2, 3), torch.ones(2, 3)
    sizes, strides = [[2, 3], [None, 3]], [[3, 1], [None, None]]
    check = torch_private.TensorGuards(x, y, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    assert check(y, x) and check(x, torch.ones(3, 7).T)
    others = [x.double(), x[:1], x[0], torch.ones(3, 2).T, x.clone().requires_grad_(), nn.Parameter(x, False), y, None]
    assert not any(check(other, y) for other in (*others, x.to("meta"), x.to_sparse()))
    for context in (torch.inference_mode(), PassOn()):
        with context:
            assert not check(x, y)
    assert torch.vmap(lambda row: row * check(x, y))(x).sum() == 0


def test_mode_stack():
    mode = TorchFunctionMode()
    assert not torch_private.has_modes()
    with torch.device("meta"):
        torch_private.push_mode(mode)
        active, found = torch_private.has_modes(), torch_private.modes()
        torch_private.pop_mode()
    assert active and type(found[0]) is torch_private.DeviceContext and found[1] is mode


def test_what_else_can_intercept_a_call():
    def active():
        return [
            bool(torch_private.dispatch_mode_count()),
            not torch_private.torch_function_enabled(),
            torch_private.in_dual_level(),
            torch_private.has_saved_tensor_hooks(),
        ]

    hooks = torch.autograd.graph.saved_tensors_hooks(id, id)
    for place, context in enumerate(
        (PassOn(), torch_private.NoTorchFunction, torch.autograd.forward_ad.dual_level(), hooks)
    ):
        with context() if context is torch_private.NoTorchFunction else context:
            assert active() == [at == place for at in range(4)]
    assert not torch_private.transforms_active()
    assert torch.vmap(lambda row: row * torch_private.transforms_active())(torch.ones(1)) == 1


def test_attention_backends_come_in_order():
    order = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(order, set_priority=True):
        assert torch_private.attention_backends() == tuple(order)


def test_a_module_call_has_a_frame_with_its_arguments():
    module, x = nn.Tanh(), torch.ones(1)
    (names,) = (names for frame, names in frames_of(lambda: module(x)) if frame.f_code is torch_private.MODULE_CALL)
    assert names["self"] is module and names["args"][0] is x and names["kwargs"] == {}


def test_a_checkpoint_has_a_frame_with_its_arguments():
    checkpoint, x = torch.utils.checkpoint.checkpoint, torch.ones(1)
    frame, names = frames_of(lambda: checkpoint(torch.sin, x, use_reentrant=False))[1]
    assert frame.f_code is torch_private.CHECKPOINT_CALL and torch_private.checkpoint_called(frame) is checkpoint
    assert names["args"][1] is x and names["kwargs"] == {"use_reentrant": False}


def test_where_a_module_keeps_its_members_and_hook_options():
    module = nn.Sequential(nn.BatchNorm1d(1))
    found = [
        vars(owner)[table]
        for owner, table in zip((module, *module, *module), torch_private.MODULE_MEMBERS, strict=True)
    ]
    assert ["0" in found[0], "weight" in found[1], "running_mean" in found[2]] == [True] * 3
    handle = module.register_forward_hook(print, with_kwargs=True, always_call=True)
    assert all(list(vars(module)[table]) == [handle.id] for table in ("_forward_hooks", *torch_private.HOOK_OPTIONS))


def test_the_plumbing_is_where_it_is_expected(request):
    assert [path for path in torch_private.PLUMBING if not (request.path / path).exists()] == []


def test_version_counters_and_bases():
    x = torch.ones(2)
    view = x[:1].add_(1)
    assert torch_private.version_of(x) == 1 and torch_private.base_of(view) is x is torch_private.base_of(x)
    torch_private.set_version(view, 0)
    assert torch_private.version_of(x) == 0


def test_plain_tensor_types():
    class Plain(torch.Tensor):
        pass

    class Watching(torch.Tensor):
        __torch_function__ = classmethod(print)

    class Dispatching(torch.Tensor):
        __torch_dispatch__ = classmethod(print)

    found = map(torch_private.is_plain_tensor_type, (nn.Parameter, Plain, Watching, Dispatching))
    assert list(found) == [True, True, False, False]


def test_torchs_own_functions():
    own = (torch.sin, torch.Tensor.add, torch.Tensor.__getitem__, nn.functional.relu, nn.functional.linear)
    assert all(map(torch_private.is_torch_function, own))
    assert not any(map(torch_private.is_torch_function, (len, frames_of, list.append)))


def test_operators_and_their_schemas():
    x, y = torch.ones(1), torch.ones(1)
    assert torch_private.operator_name(torch.ops.aten.sin) == "aten.sin" and not torch_private.operator_name(torch.sin)
    (written,) = torch_private.written_by_schema(torch.ops.aten.add_.Tensor, (x, y), {})
    assert written is x
    ((schema, tags),) = torch_private.schemas_of(torch.ops.aten.bernoulli_.float)
    assert schema.is_mutable and torch.Tag.nondeterministic_seeded in tags
    assert not torch_private.schemas_of(torch.ops.aten.add.int) and not torch_private.schemas_of(torch.sin)
    generated = (torch.sin, nn.functional.linear, torch.fft.fft, torch.linalg.inv, torch.special.i1)
    assert all(map(torch_private.is_generated, generated)) and not torch_private.is_generated(torch.get_num_threads)
    assert torch_private.branch_of(nn.functional.max_pool2d).__name__ == "_max_pool2d"
    assert torch_private.branch_of(nn.functional.relu) is None


def test_is_profiling():
    with torch.profiler.profile():
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()

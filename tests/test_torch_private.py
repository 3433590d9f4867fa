"""What the recorder and the guards assume about torch's private names. The backends' are tested beside them."""

import inspect
import threading

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tracer
from tracer import torch_private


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
    assert not torch_private.has_modes()
    with torch.device("meta"), TorchFunctionMode() as mode:
        active, found = torch_private.has_modes(), torch_private.modes()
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


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "node_creation_hook"), reason="this torch has no such hooks")
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_node_creation_hook_sees_eagers_nodes(is_warm):
    def function(x):
        x.cos()
        return x.sin() + x.sin() if x.sum() > 0 else x.exp()

    def nodes_of(run, sign):
        seen = []
        with torch.autograd.graph.node_creation_hook(lambda node: seen.append(node.name())):
            run(torch.full((2,), sign, requires_grad=True))
        return seen

    fast = tracer.jit(function)
    for _ in range(3 * is_warm):
        fast(torch.ones(2, requires_grad=True))
    for sign in (1.0, 1.0, -1.0, -1.0, 1.0):
        assert nodes_of(fast, sign) == nodes_of(function, sign)
    assert tracer.stats(fast).hits == 2 * is_warm


def test_attention_backends_come_in_order():
    order = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(order, set_priority=True):
        assert torch_private.attention_backends() == tuple(order)


def test_where_a_module_keeps_its_members():
    module = nn.Sequential(nn.BatchNorm1d(1))
    found = [
        vars(owner)[table]
        for owner, table in zip((module, *module, *module), torch_private.MODULE_MEMBERS, strict=True)
    ]
    assert ["0" in found[0], "weight" in found[1], "running_mean" in found[2]] == [True] * 3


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

    classes = nn.Parameter, Plain, Watching, Dispatching
    handlers = [inspect.getattr_static(cls, "__torch_function__") for cls in classes]
    assert list(map(torch_private.is_default_handler, handlers)) == [True, True, False, True]
    assert list(map(torch_private.overrides_dispatch, classes)) == [False, False, False, True]


def test_each_operator_of_a_tensor_does_what_its_method_does():
    x, y = torch.tensor([[2.0, 5.0], [3.0, 1.0]]), torch.tensor([[1.0, 5.0], [4.0, 2.0]])
    for special, method in torch_private.TENSOR_OPERATORS.items():
        assert torch.equal(getattr(x.clone(), special)(y), getattr(x.clone(), method)(y)), special


def test_which_custom_operators_may_run_any_python():
    @torch.library.custom_op("private_names::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert torch_private.may_run_any_python(getattr(double, torch_private.OVERLOAD_OF_CUSTOM_OP))
    assert not torch_private.may_run_any_python(torch.ops.quantized.linear_dynamic)


def test_torchs_own_functions():
    own = (torch.sin, torch.Tensor.add, torch.Tensor.__getitem__, nn.functional.relu, nn.functional.linear)
    assert all(map(torch_private.is_torch_function, own))
    assert not any(map(torch_private.is_torch_function, (len, tracer.jit, list.append)))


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


def test_announcing_export():
    with torch_private.announcing_export():
        assert torch.compiler.is_exporting() and not torch.compiler.is_compiling()
    assert not torch.compiler.is_exporting()


def test_dynamos_table_of_modules():
    from torch._dynamo.mutation_guard import GenerationTracker

    assert torch_private.is_dynamo_bookkeeping(GenerationTracker.tag.__func__)
    assert not torch_private.is_dynamo_bookkeeping(GenerationTracker.check.__func__)


def test_inductors_idle_threads_do_not_split_a_call():
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    with config.patch(compile_threads=2):
        assert AsyncCompile.pool().submit(threading.get_ident).result() in torch_private.compiler_threads()
    seen = []

    @tracer.jit(strict=True)
    def keep(x):
        seen[:] = [x + 1]
        return seen[0] * 2

    assert [keep(torch.ones(1)).item() for _ in range(4)] == [4] * 4 and tracer.stats(keep).hits

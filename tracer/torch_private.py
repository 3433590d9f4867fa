"""Every private name of torch that tracer relies on. tests/test_torch_private.py pins each one."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as torch_pytree
from torch.utils._device import DeviceContext

__all__ = ["DeviceContext", "torch_pytree"]

_C: Any = torch._C
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def _is_autocast_device(name: str) -> bool:
    try:
        return _C._is_autocast_available(name)
    except RuntimeError:  # Not a device type in this release.
        return False


# Guards, checked in C++.
dict_version = _C._dynamo.guards.dict_version
GlobalStateGuard = _C._dynamo.guards.GlobalStateGuard
TensorGuards = _C._dynamo.guards.TensorGuards

# The stack of torch function modes, and the other things that can intercept a call.
has_modes = _C._is_torch_function_mode_enabled
torch_function_enabled = _C._is_torch_function_enabled
dispatch_mode_count = _C._len_torch_dispatch_stack
transforms_active = _C._are_functorch_transforms_active
NoTorchFunction = _C.DisableTorchFunction
PRINT_OPTIONS = torch._tensor_str.PRINT_OPTS
NoSubclassOverrides = _C.DisableTorchFunctionSubclass
TensorBase = _C.TensorBase
FunctionBase = _C._FunctionBase
saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
is_profiling = _C._autograd._profiler_enabled

C_MODULE, LOW_RANK_MODULE, GROUPED_MM = "torch._C", "torch._lowrank", "_grouped_mm"
FORWARD_MODE, DUAL_LEVEL = vars(torch.autograd.forward_ad), "_current_level"
ADD_LOAD_HOOK, DYNAMO_TRACES_INSTEAD = "_register_load_state_dict_pre_hook", "_torchdynamo_inline"
REPLICATE, BACKWARD_CLASS = "_replicate_for_data_parallel", "_backward_cls"
MODULE_MEMBERS = ("_modules", "_parameters", "_buffers")  # The dicts in which nn.Module keeps its members.
AUTOCAST_DEVICES = [
    name for name in "cpu cuda xpu mps xla hpu ipu mtia maia privateuseone".split() if _is_autocast_device(name)
]

# Their threads and signal handlers serve data loaders and Inductor, and run none of the program's code.
HELPER_MODULES = ("torch.utils.data._utils.", "torch._inductor.")
# Torch's C++ functions, past any patch on `torch` or `F`. A patch that wraps one must not run again beneath a kernel.
unpatched: Any = types.SimpleNamespace(
    **{name: getattr(_C._nn, name) for name in "gelu linear relu6 scaled_dot_product_attention silu".split()},
    **{
        name: getattr(_C._VariableFunctions, name)
        for name in "addmm batch_norm cat conv2d layer_norm max_pool2d relu rsqrt sigmoid".split()
    },
)
# C functions and classes that switch a setting which `record.torch.settings` reads, or keep autocast's own books.
SETTERS = (
    *("_set_grad_enabled", "set_autocast_", "_set_sdp_priority_order"),
    *(f"_set_sdp_use_{name}" for name in ("cudnn", "flash", "math", "mem_efficient", "overrideable")),
)
SWITCHES = (_C._InferenceMode, _C.DisableTorchFunctionSubclass)
AUTOCAST_BOOKKEEPING = ("autocast_increment_nesting", "autocast_decrement_nesting", "clear_autocast_cache")
# C functions that look only at the types of their arguments, and those that compute with constants.
TYPE_TESTS = (_C._has_torch_function, _C._has_torch_function_unary, _C._has_torch_function_variadic)
PURE_FUNCTIONS = (_C._log_api_usage_once, _C._infer_size, _C._nn._parse_to)
# Getters by their names, whose answers are objects or cannot be asked for again.
UNSTEADY_GETTERS = ("_get_function_stack_at", "_peek_should_skip_torch_function", "_get_approximate_time")
TENSOR_LOOKS = (
    TensorBase.is_inference,
    TensorBase.is_conj,
    TensorBase.is_neg,
    TensorBase.is_pinned,
    TensorBase.type,
    torch._nested_tensor_from_mask_left_aligned,
    torch._has_compatible_shallow_copy_type,
)
PybindClass, PybindMethod = type(_C._InferenceMode), type(vars(_C._InferenceMode)["__enter__"])
MAKE_SUBCLASS = (TensorBase._make_subclass, TensorBase._make_wrapper_subclass)
CustomOpDef, OVERLOAD_OF_CUSTOM_OP = torch._library.custom_ops.CustomOpDef, "_opoverload"
# The special methods that torch has in C, each with the method that does its work.
TENSOR_OPERATORS = {
    **{f"__{name}__": name for name in ("add", "sub", "mul", "matmul", "lt", "le", "gt", "ge", "eq", "ne")},
    **{f"__i{name}__": f"{name}_" for name in ("add", "sub", "mul")},
    "__radd__": "add",
    "__rmul__": "mul",
    "__truediv__": "div",
    "__idiv__": "div_",
    "__mod__": "remainder",
}


def versions_check(tables: list[dict[Any, Any]]) -> Callable[[], bool]:
    """Tells, without leaving C++, whether none of these dicts has changed since."""
    return _check_of_each(tables, lambda manager, table: manager.add_dict_version_guard(table, [], None))


def identities_check(objects: list[Any]) -> Callable[[], bool]:
    """As above, whether each object still has its class and its `__dict__`. The caller keeps those alive."""

    def guard(manager: Any, thing: Any) -> None:
        manager.add_type_match_guard(id(type(thing)), [], None)
        namespace = object.__getattribute__(thing, "__dict__")
        manager.get_generic_dict_manager("", None, None).add_id_match_guard(id(namespace), [], None)

    return _check_of_each(objects, guard)


def _check_of_each(subjects: list[Any], guard: Callable[[Any, Any], None]) -> Callable[[], bool]:
    # A manager looks through all its children before it adds one, so they are nested in short rows.
    rows = tuple(tuple(subjects[start : start + 32]) for start in range(0, len(subjects), 32))
    root = _C._dynamo.guards.RootGuardManager()
    for number, row in enumerate(rows):
        manager = root.tuple_getitem_manager(number, "", None, None)
        for place, subject in enumerate(row):
            guard(manager.tuple_getitem_manager(place, "", None, None), subject)
    return functools.partial(root.check, rows)


def modes() -> list[Any]:
    """The active torch function modes, outermost first."""
    return [_C._get_function_stack_at(place) for place in range(_C._len_torch_function_stack())]


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks(True) is not None


def _find_node_hooks_test() -> Callable[[], bool] | None:
    test = getattr(ctypes.PyDLL(_C.__file__), "_ZN2at4impl17NodeCreationHooks5emptyEv", None)
    if test is not None:
        test.restype = ctypes.c_bool
    return test


# Whether no `node_creation_hook` is active, which only C++ can ask. None in torch 2.11, which has no such hooks.
has_no_node_hooks = _find_node_hooks_test()


def has_node_hooks() -> bool:
    return has_no_node_hooks is not None and not has_no_node_hooks()


def in_dual_level() -> bool:
    return FORWARD_MODE[DUAL_LEVEL] >= 0


def attention_backends() -> tuple[Any, ...]:
    """The enabled attention backends, in order of priority."""
    return tuple(torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True))


def attention_switches() -> tuple[Any, ...]:
    """What `attention_backends` is made from, which is ten times as quick to read."""
    return (
        _C._get_flash_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_overrideable_sdp_enabled(),
        _C._get_sdp_priority_order(),
    )


def convolution_switches() -> tuple[bool, bool]:
    """Whether oneDNN and cuDNN may run convolutions and recurrent layers."""
    return _C._get_mkldnn_enabled(), _C._get_cudnn_enabled()


def version_of(tensor: torch.Tensor) -> int:
    """How often `tensor` was written to; inference tensors do not count."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_sole_owner(holder: list[torch.UntypedStorage]) -> bool:
    """Whether this list of one storage is all that refers to it, in C++ and in Python."""
    unused = [torch.UntypedStorage()]
    return _C._storage_Use_Count(holder[0]._cdata) == 1 and sys.getrefcount(holder[0]) == sys.getrefcount(unused[0])


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange the bytes of two storages of one size, without copying. Where torch cannot, each keeps its own."""
    if hasattr(first, "_swap_data_ptr_"):
        first._swap_data_ptr_(second)


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return _C._is_alias_of(first, second)


def is_default_handler(handler: Any) -> bool:
    """Whether a `__torch_function__`, as its class holds it, runs none of the user's Python."""
    return handler is _C._disabled_torch_function_impl or handler is vars(torch.Tensor)["__torch_function__"]


def overrides_dispatch(cls: type[torch.Tensor]) -> bool:
    return cls.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def is_traceable_subclass(cls: type) -> bool:
    """Whether a tensor subclass has promised that its operations are functions of what it flattens into."""
    return hasattr(cls, "__tensor_flatten__")


def flattened_form(tensor: Any) -> Any:
    """The context of such a subclass, and the metadata of its inner tensors."""
    names, context = tensor.__tensor_flatten__()
    inner = [getattr(tensor, name) for name in names]
    return context, names, [_form_of_part(part) for part in inner]


def _form_of_part(part: Any) -> Any:
    if not isinstance(part, torch.Tensor):
        return part
    return flattened_form(part) if is_traceable_subclass(type(part)) else (part.dtype, part.device)


def _kernel_places(operator: Any) -> list[str]:
    """One line for each kernel of an operator: its dispatch key, and the file that registered it."""
    dumps = (_C._dispatch_dump(overload.name()).splitlines() for overload in _overloads(operator))
    return [
        line for dump in dumps for line in dump if "registered at" in line and not line.startswith(("debug", "Meta"))
    ]


@functools.lru_cache(maxsize=256)
def may_run_any_python(operator: Any) -> bool:
    """Whether a custom operator has a kernel in Python, about which nothing is known."""
    return not is_composed(operator) and not all(".cpp:" in line or ".cu:" in line for line in _kernel_places(operator))


@functools.lru_cache(maxsize=256)
def is_composed(operator: Any) -> bool:
    """Whether an installed library declares that a custom operator only calls others, and draws no random numbers."""
    places, is_seeded = (
        _kernel_places(operator),
        any(torch.Tag.nondeterministic_seeded in o.tags for o in _overloads(operator)),
    )
    return (
        bool(places)
        and not is_seeded
        and all(line.startswith("CompositeImplicit") and "-packages" in line for line in places)
    )


def hidden_from_dynamo(function: types.FunctionType) -> Any:
    """The function that torch has wrapped only so that Dynamo skips it, as with `zero_grad`; else None."""
    return function.__dict__.get("__wrapped__") if function.__code__ is _HIDING_CODE else None


def is_made_by_dynamo(function: types.FunctionType) -> bool:
    """Whether `torch.compile` or `torch.compiler.disable` made this function."""
    return not function.__dict__.keys().isdisjoint(("_torchdynamo_disable", "_torchdynamo_orig_callable"))


_HIDING_CODE = torch._disable_dynamo(lambda: None).__code__
group_by_device_and_dtype = _C._group_tensors_by_device_and_dtype


def is_dynamo_bookkeeping(function: types.FunctionType) -> bool:
    """Once `torch.compile` has run, each new module is entered in a table that only Dynamo reads."""
    is_tag = function.__qualname__.endswith("GenerationTracker.tag")
    return is_tag and function.__module__ == "torch._dynamo.mutation_guard"


def compiler_threads() -> list[int]:
    """The threads in which Inductor runs the C++ compiler. They stay, idle, once it has."""
    compiler = getattr(sys.modules.get("torch._inductor.async_compile"), "AsyncCompile", None)
    if compiler is None or not compiler.pool.cache_info().currsize:
        return []
    return [thread.ident for thread in list(compiler.pool()._threads)]


def script_holds_tensors(function: Any) -> bool:
    """Whether a TorchScript function has a tensor as a constant, as tracing leaves one."""
    graph = function.inlined_graph  # Its nodes live only as long as it does.
    return any(isinstance(node.output().type(), _C.TensorType) for node in graph.findAllNodes("prim::Constant"))


def script_nodes(function: Any) -> set[tuple[str, str]]:
    """The kind and the schema of each node of a TorchScript function."""
    graph = function.inlined_graph
    nodes = [*graph.nodes()]
    for node in nodes:
        nodes += (inner for block in node.blocks() for inner in block.nodes())
    return {(node.kind(), node.schema()) for node in nodes}


def may_return_none(target: Any) -> bool:
    """Whether a custom operator or TorchScript function gives None on some calls only."""
    schemas = [each._schema for each in _overloads(target)] or [target.schema]
    types = (str(result.type) for schema in schemas for result in schema.returns)
    return any(word in text for text in types for word in ("Optional", "Union", "Any"))


def returns_a_list(target: Any, name: str) -> bool:
    """Whether an operator may give a list of tensors, whose length is not in its schema."""
    overloads = _overloads(target) or _aten_overloads(name)
    return not overloads or any("List" in str(result.type) for each in overloads for result in each._schema.returns)


def is_variable_function(name: str) -> bool:
    """Whether `torch` has an operator of this name that is written in C++."""
    return name in vars(torch) and hasattr(_C._VariableFunctions, name) and not name.startswith("__")


def is_torch_function(target: Any) -> bool:
    """Whether `target` is a function, method or class that torch itself defines."""
    if type(target) is types.FunctionType:
        return target.__code__.co_filename.startswith(TORCH_FOLDER)
    if type(target) in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return target.__objclass__ is TensorBase
    if type(target) is types.BuiltinFunctionType or isinstance(target, type):
        return (target.__module__ or "").partition(".")[0] == "torch" or (
            getattr(_C._VariableFunctions, target.__name__, None) is target
        )
    return False


# Under `torch.export`.
assert_at_run_time = torch._assert_async
assume = torch._check


def depends_on_values(symbol: Any) -> bool:
    """Whether a symbolic number comes from the elements of a tensor, and not from sizes alone."""
    return not symbol.node.has_hint()


def announcing_export() -> contextlib.AbstractContextManager[Any]:
    """A context in which `torch.compiler.is_exporting()` is true, and `is_compiling()` is not."""
    compiler: Any = torch.compiler
    if hasattr(compiler, "_session_flags"):
        return compiler._session_flags(compiler._IS_EXPORTING)
    from unittest import mock  # Torch 2.11 keeps the answer in a global.

    return mock.patch.object(compiler, "_is_exporting_flag", True)


def sizes_of_one_stay_dynamic(enabled: bool) -> Any:
    """A context in which a dynamic size is not fixed merely because it is 1 in the example."""
    import torch.fx.experimental._config as config

    return config.patch(backed_size_oblivious=enabled)  # type: ignore[attr-defined]


OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def operator_name(target: Any) -> str:
    """`aten.sin` and the like for an operator from `torch.ops`, else ""."""
    return str(target) if issubclass(type(target), OPERATOR_TYPES) else ""


def _overloads(operator: Any) -> list[Any]:
    if isinstance(operator, torch._ops.OpOverloadPacket):
        return [getattr(operator, name) for name in operator.overloads()]
    return [operator] if isinstance(operator, torch._ops.OpOverload) else []


def written_by_schema(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that some overload of an operator from `torch.ops` may write to."""
    return [
        args[place] if place < len(args) and not formal.kwarg_only else kwargs.get(formal.name)
        for overload in _overloads(target)
        for place, formal in enumerate(overload._schema.arguments)
        if formal.is_write
    ]


def _aten_overloads(name: str) -> list[Any]:
    return _overloads(getattr(torch.ops.aten, name, None)) if name and not name.startswith("__") else []


def schema_defaults(name: str, required: Any) -> list[tuple[int | None, str, Any]]:
    """The position, keyword and default of each parameter, in each overload of the ATen operator of this name."""
    return [
        (
            None if formal.kwarg_only else place,
            formal.name,
            formal.default_value if formal.has_default_value() else required,
        )
        for overload in _aten_overloads(name)
        for place, formal in enumerate(overload._schema.arguments)
    ]


# The dispatch key just above those of dense tensors. It is reserved for a backend that is not part of torch.
# Operators that take no tensor, such as `zeros`, never reach it.
_SPARE_KEY_NAME = "FPGA"
_SPARE_KEY = _C._dispatch_key_parse(_SPARE_KEY_NAME)
with_spare_key = functools.partial(_C._IncludeDispatchKeyGuard, _SPARE_KEY)
set_spare_key = functools.partial(_C._dispatch_tls_set_dispatch_key_included, _SPARE_KEY)


def register_under_spare_key(kernels: dict[Any, Callable[..., Any]]) -> list[torch.library.Library]:
    """Gives operators these kernels, in threads that have the key on. Where one returns None, torch's runs.

    They stay while the result is kept. It is empty if another library has taken the key.
    """
    if _C._dispatch_has_backend_fallback(_SPARE_KEY):
        return []

    def serve(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = kernels[operator](*args, **kwargs)
        return operator.redispatch(keys.remove(_SPARE_KEY), *args, **kwargs) if result is None else result

    library, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _SPARE_KEY_NAME)
    for operator in kernels:
        library.impl(operator, functools.partial(serve, operator), _SPARE_KEY_NAME, with_keyset=True)
    # An operator's generic kernel serves any backend's key, so it would run in place of the one for the CPU.
    with_kernel = _C._dispatch_get_registrations_for_dispatch_key
    for name in set(with_kernel("CompositeExplicitAutograd")).intersection(with_kernel("CPU")):
        if name.startswith("aten::"):
            library.impl(name, torch.library.fallthrough_kernel, _SPARE_KEY_NAME)
    return [library, others]


empty_strided = _C._dynamo.guards._empty_strided_cpu  # Takes sizes, strides and a dtype, and skips the dispatcher.
CPU_LIBRARY = os.path.join(TORCH_FOLDER, "lib", "libtorch_cpu.so")  # It links the OpenMP runtime that torch uses.


def is_generated(function: types.BuiltinFunctionType) -> bool:
    """Whether a C function is among those that torch generates from ATen's schemas, or keeps beside them."""
    home: object = function.__self__
    if home is None:
        return getattr(_C._VariableFunctions, function.__name__, None) is function
    return home is _C._nn or home is _C._fft or home is _C._linalg or home is _C._special


@functools.cache
def tensor_offsets() -> tuple[int, int] | None:
    """Where a tensor object has the handle that torch's C interface takes, and where that has its dispatch keys."""
    tensor = empty_strided((1,), (1,), torch.float32)
    handle = _offset_of(tensor._cdata, id(tensor), TensorBase.__basicsize__)
    keys = _offset_of(_C._dispatch_keys(tensor).raw_repr(), tensor._cdata, 256)
    return None if handle is None or keys is None else (handle, keys)


def _offset_of(word: int, start: int, most_bytes: int) -> int | None:
    return next((at for at in range(0, most_bytes, 8) if ctypes.c_uint64.from_address(start + at).value == word), None)


_SEED, _TWISTER = 80, (16, 88, 96, 100)  # Offsets in a CPU generator.


def twister_of(generator: Any) -> tuple[int, ...]:
    """Where a CPU generator has its mutex, its count of unused words plus one, its count of used words, and those."""
    return tuple(generator._cdata + offset for offset in _TWISTER)


def has_known_twister() -> bool:
    """Whether `twister_of` holds for this build of torch."""
    generator: Any = torch.Generator("cpu").manual_seed(0x1234_5678_9ABC)
    if _offset_of(generator.initial_seed(), generator._cdata, _SEED + 8) != _SEED:
        return False
    mutex, *fields = twister_of(generator)
    found = [ctypes.c_uint32.from_address(field).value for field in fields]
    return found == [1, 0, 0x5678_9ABC] and not any(ctypes.string_at(mutex, 40))


def schemas_of(operator: Any) -> list[tuple[Any, Any]]:
    """The schema and the tags of each overload of an operator from `torch.ops`, less TorchScript's builtins."""
    return [(each._schema, each.tags) for each in _overloads(operator) if _C._dispatch_has_kernel(each.name())]


def branch_of(function: Any) -> Any:
    """For a function such as `F.max_pool2d`, which picks one of two by a flag, one of those. Else None."""
    return torch._jit_internal.boolean_dispatched.get(function, {}).get("if_false")

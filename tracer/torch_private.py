"""Every private name of torch that tracer relies on. tests/test_torch_private.py pins each one."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._pytree as torch_pytree
from torch.utils._device import DeviceContext

__all__ = ["DeviceContext", "torch_pytree"]

_C: Any = torch._C
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep

# Guards, checked in C++.
dict_version = _C._dynamo.guards.dict_version
GlobalStateGuard = _C._dynamo.guards.GlobalStateGuard
TensorGuards = _C._dynamo.guards.TensorGuards

# The stack of torch function modes, and the other things that can intercept a call.
push_mode = _C._push_on_torch_function_stack
pop_mode = _C._pop_torch_function_stack
has_modes = _C._is_torch_function_mode_enabled
torch_function_enabled = _C._is_torch_function_enabled
dispatch_mode_count = _C._len_torch_dispatch_stack
transforms_active = _C._are_functorch_transforms_active
NoTorchFunction = _C.DisableTorchFunction
TensorBase = _C.TensorBase
saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
set_grad_enabled = _C._set_grad_enabled
is_profiling = _C._autograd._profiler_enabled

# What nn.Module runs around `forward`, and the dicts in which it keeps its members.
MODULE_CALL = torch.nn.Module._call_impl.__code__
MODULE_MEMBERS = ("_modules", "_parameters", "_buffers")
HOOK_OPTIONS = ("_forward_hooks_always_called", "_forward_hooks_with_kwargs")  # Filled along with `_forward_hooks`.

# Files whose Python only forwards to torch's kernels or switches its modes: it reads none of the user's state.
PLUMBING = tuple(
    TORCH_FOLDER + name.replace("/", os.sep)
    for name in (
        "overrides.py",
        "functional.py",
        "_tensor.py",
        "_ops.py",
        "_compile.py",
        "_dynamo/",
        "_library/",
        "_functorch/utils.py",
        "amp/autocast_mode.py",
        "autograd/function.py",
        "autograd/grad_mode.py",
        "nn/functional.py",
        "nn/attention/__init__.py",
        "utils/_device.py",
        "utils/checkpoint.py",
    )
)

# C functions that switch a setting which `record.settings` reads, and those that need no guard of their own.
SETTERS = ("_set_grad_enabled", "set_autocast_", "_set_sdp_")
HARMLESS = frozenset(
    """
    _has_torch_function _has_torch_function_unary _has_torch_function_variadic _is_torch_function_enabled
    _is_torch_function_mode_enabled _len_torch_function_stack _get_function_stack_at _get_tracing_state _is_tracing
    _is_autocast_available _get_privateuse1_backend_name _log_api_usage_once _get_sdp_priority_order
    _are_functorch_transforms_active is_functorch_wrapped_tensor _is_functional_tensor _infer_size
    _peek_should_skip_torch_function
    autocast_increment_nesting autocast_decrement_nesting clear_autocast_cache get_autocast_dtype is_autocast_enabled
    is_autocast_cache_enabled is_grad_enabled is_inference_mode_enabled get_default_dtype promote_types can_cast
    """.split()
)
MODE_STACK_EDITS = ("_push_on_torch_function_stack", "_pop_torch_function_stack")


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


def in_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def attention_backends() -> tuple[Any, ...]:
    """The enabled attention backends, in order of priority."""
    return tuple(torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True))


def checkpoint_called(frame: types.FrameType) -> Any:
    """`torch.utils.checkpoint.checkpoint` if `frame` is a call of it, else None."""
    checkpoint = getattr(sys.modules.get("torch.utils.checkpoint"), "checkpoint", None)
    return checkpoint if checkpoint and frame.f_locals.get("fn") is checkpoint.__wrapped__ else None


CHECKPOINT_CALL = torch._disable_dynamo(lambda: None).__code__


def version_of(tensor: torch.Tensor) -> int:
    """How often `tensor` was written to; inference tensors do not count."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_plain_tensor_type(cls: type[torch.Tensor]) -> bool:
    """Whether operations on instances of `cls` run none of the user's Python."""
    handler = getattr(cls.__torch_function__, "__func__", cls.__torch_function__)
    default = handler in (_C._disabled_torch_function_impl, vars(torch.Tensor)["__torch_function__"].__func__)
    return default and cls.__torch_dispatch__ is _C._disabled_torch_dispatch_impl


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


@contextlib.contextmanager
def announcing_export(announce: bool) -> Iterator[None]:
    """Sets what `torch.compiler.is_exporting()` says, in every thread."""
    before, torch.compiler._is_exporting_flag = torch.compiler._is_exporting_flag, announce
    try:
        yield
    finally:
        torch.compiler._is_exporting_flag = before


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


is_batched_gradient = _C._functorch.is_legacy_batchedtensor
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


def schemas_of(operator: Any) -> list[tuple[Any, Any]]:
    """The schema and the tags of each overload of an operator from `torch.ops`, less TorchScript's builtins."""
    return [(each._schema, each.tags) for each in _overloads(operator) if _C._dispatch_has_kernel(each.name())]


def branch_of(function: Any) -> Any:
    """For a function such as `F.max_pool2d`, which picks one of two by a flag, one of those. Else None."""
    return torch._jit_internal.boolean_dispatched.get(function, {}).get("if_false")

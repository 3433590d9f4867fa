"""What is known about common torch calls. A call that is not listed is still replayed; nothing is assumed of it."""

from __future__ import annotations

import functools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.attention
import torch.nn.functional as F

from tracer import torch_private
from tracer.trace import runtime
from tracer.trace.ir import Call, Value, values_in


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Fresh results, whose sizes follow from the sizes of the arguments. Any argument may be a tensor.
ELEMENTWISE = _names("""
    abs add addcmul addcdiv bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clamp_max clamp_min clip cos div
    elu eq erf exp expm1 floor floor_divide fmod ge gelu gt hardsigmoid hardswish hardtanh isfinite isinf isnan le
    leaky_relu lerp log log1p log2 log10 log_sigmoid logical_and logical_not logical_or logit lt masked_fill maximum
    minimum mish mul nan_to_num ne neg pow reciprocal relu relu6 remainder round rsqrt rsub sigmoid sign silu sin
    softplus sqrt square sub tan tanh true_divide where __and__ __eq__ __floordiv__ __invert__ __mod__ __or__ __pow__
    __rand__ __rdiv__ __rfloordiv__ __rmod__ __ror__ __rpow__ __rsub__ __rtruediv__ __xor__
""")
_TAKING_TENSORS = ELEMENTWISE | _names("""
    addmm baddbmm batch_norm bmm bucketize cat concat concatenate conv1d conv2d conv3d cross_entropy embedding gather
    group_norm index_add index_copy index_put index_select layer_norm linear masked_scatter matmul mm mse_loss outer
    polar rms_norm scaled_dot_product_attention scatter scatter_add stack
""")
# As above, but a tensor in any place but the first stands for a number, which sizes may depend on.
_TAKING_NUMBERS = _names("""
    adaptive_avg_pool1d adaptive_avg_pool2d all amax amin any argmax argmin argsort avg_pool1d avg_pool2d clone cumsum
    diff empty_like flip full_like glu interpolate log_softmax logsumexp max max_pool1d max_pool2d mean min new_empty
    new_full new_ones new_zeros norm normalize ones_like pad prod repeat repeat_interleave roll softmax sort std sum
    tile topk tril triu var zeros_like
""")
FACTORIES = _names("arange empty eye full linspace ones tensor zeros")
# The result is the argument itself if it has the right dtype and device, whatever its sizes.
CASTS = _names("as_tensor bfloat16 bool cpu double float half int long to type type_as")
DROPOUTS = _names("alpha_dropout dropout dropout1d dropout2d dropout3d")
# The result may share memory with an argument.
_VIEWS_TAKING_TENSORS = CASTS | _names("broadcast_tensors einsum expand_as reshape_as view_as")
VIEWS = (_VIEWS_TAKING_TENSORS | DROPOUTS) | _names("""
    T __getitem__ broadcast_to chunk contiguous data detach expand flatten mT movedim narrow permute reshape select
    split split_with_sizes squeeze swapaxes t transpose unbind unflatten unfold unsqueeze view view_as_complex
    view_as_real
""")
_FRESH = _TAKING_TENSORS | _TAKING_NUMBERS | FACTORIES
RESHAPING = _names("""
    as_strided_ detach_ requires_grad_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_
""")
_IN_PLACE_DUNDERS = _names("""
    __iadd__ __iand__ __idiv__ __ifloordiv__ __ilshift__ __imod__ __imul__ __ior__ __ipow__ __irshift__ __isub__
    __itruediv__ __ixor__ __setitem__
""")

# Arithmetic on Python numbers, with its spelling. Operators are parenthesised by the printer.
ARITHMETIC: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.floordiv: "{} // {}",
    operator.mod: "{} % {}",
    operator.pow: "{} ** {}",
    operator.neg: "-{}",
    operator.eq: "{} == {}",
    operator.ne: "{} != {}",
    operator.lt: "{} < {}",
    operator.le: "{} <= {}",
    operator.gt: "{} > {}",
    operator.ge: "{} >= {}",
    operator.is_: "{} is {}",
}
NUMBER_FUNCTIONS = frozenset((*ARITHMETIC, abs, round, math.ceil, math.floor, math.trunc))

MODULES = {
    "F": F,
    "torch": torch,
    "torch.fft": torch.fft,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.nn.attention": torch.nn.attention,
    "math": math,
}


@functools.lru_cache(maxsize=4096)
def _home(target: Any) -> tuple[str, str]:
    name = getattr(target, "__name__", "")
    if torch_private.is_torch_function(target) or getattr(target, "__module__", None) == "math":
        short = name.removeprefix("fft_").removeprefix("linalg_").removeprefix("special_")
        if getattr(torch.Tensor, name, None) is target or (name == "pow" and torch.Tensor.__pow__ is target):
            return "Tensor", name if getattr(torch.Tensor, name) is target else "__pow__"
        for prefix, module in MODULES.items():
            for candidate in (name, short):
                if vars(module).get(candidate) is target:
                    return prefix, candidate
        return "", name
    return "", ""


def home_of(target: Any) -> tuple[str, str]:
    """Where torch keeps `target` ("Tensor", a key of MODULES, or "" if nowhere public), and its name, if torch's."""
    if type(target) is types.FunctionType and not torch_private.is_torch_function(target):
        return "", ""  # Kept out of the cache, which would keep it alive.
    return _home(target) if type(target) in _ROUTINES or isinstance(target, type) else ("", "")


_ROUTINES = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def name_of(call: Call) -> str:
    """The name of the torch function, method or attribute that `call` uses; "" if it uses something else."""
    if call.target is getattr:
        return call.args[1]
    return home_of(call.target)[1]


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def is_in_place(name: str) -> bool:
    return name in _IN_PLACE_DUNDERS or (name.endswith("_") and not name.endswith("__"))


def written_arguments(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments, tensors or lists of them, that the name or the schema of a call says it writes to."""
    name = home_of(target)[1]
    if not name:
        return [args[0]] if target is setattr else torch_private.written_by_schema(target, args, kwargs)
    written = [kwargs["out"]] if kwargs.get("out") is not None else []
    if is_in_place(name) or kwargs.get("inplace"):
        written.append(args[0] if args else next(iter(kwargs.values())))
    elif "batch_norm" in name or name == "instance_norm":
        # These update their running statistics without bumping a version counter.
        if target is not F.batch_norm:
            written += [*args[1:], *kwargs.values()]
        elif kwargs.get("training"):
            written += args[1:3]
    elif name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        written.append(args[1])
    if type(target) is not types.FunctionType:
        written += [argument(args, kwargs, *formal) for formal in torch_private.written_after_the_first(name)]
    return written


def draws_random(call: Call) -> bool:
    name = name_of(call)
    if name in DROPOUTS:
        return argument(call.args, call.kwargs, 2, "training", True) and argument(call.args, call.kwargs, 1, "p") != 0
    if name == "scaled_dot_product_attention":
        return argument(call.args, call.kwargs, 4, "dropout_p", 0) != 0
    return name not in _FRESH and name not in VIEWS and torch_private.is_seeded(name)


def is_arithmetic(call: Call) -> bool:
    return type(call.target) is types.BuiltinFunctionType and call.target in NUMBER_FUNCTIONS


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function of tracer's own as pure, with a fresh result."""
    vars(function)["is_tracer_kernel"] = True
    return function


def is_kernel(call: Call) -> bool:
    return type(call.target) is types.FunctionType and "is_tracer_kernel" in vars(call.target)


def is_pure(call: Call) -> bool:
    """Whether `call` is known to depend on its arguments alone and to change nothing. It may still raise."""
    if call.eager or call.writes:
        return False
    if is_arithmetic(call) or is_kernel(call) or call.target is runtime.has_form:
        return True
    name = name_of(call)
    if name in _FRESH or name in VIEWS:
        return "empty" not in name and not draws_random(call)
    return name in SIZE_READS or name in VALUE_READS


SIZE_READS = _names("__len__ is_contiguous nbytes nelement numel shape size storage_offset stride")
VALUE_READS = _names("__bool__ __float__ __index__ __int__ allclose equal item tolist")


def is_fresh(call: Call) -> bool:
    """Whether the results of `call` are known to share memory with nothing else."""
    return not call.writes and call.returned is None and (name_of(call) in _FRESH or is_kernel(call))


def may_alias(call: Call) -> list[Value]:
    """The inputs that the results of `call` may share memory with."""
    if is_fresh(call):
        return []
    if call.writes and not call.eager and not may_reshape(call):
        return list(call.writes)
    inputs = [value for value in call.inputs() if value.number is None]
    return inputs[:1] if name_of(call) == "__getitem__" else inputs


def may_reshape(call: Call) -> bool:
    """Whether `call` may change the sizes, strides or storage of a tensor that it writes to."""
    return call.target is setattr or "out" in call.kwargs or name_of(call) in RESHAPING


def sizes_ignore_values(call: Call) -> bool:
    """Whether the sizes of the results of `call` are known not to depend on the values in any tensor."""
    name = name_of(call)
    if name == "where":
        return len(call.args) + len(call.kwargs) > 1
    if name in _TAKING_TENSORS or name in _VIEWS_TAKING_TENSORS:
        if name not in ELEMENTWISE and any(map(_may_stand_for_an_int, call.inputs()[1:])):
            return False
        options = (*call.args[2:], *(part for key, part in call.kwargs.items() if key != "tensors"))
        return name == "einsum" or not any(_holds_tensor(part) for part in options if type(part) in (tuple, list))
    if name == "__getitem__":
        index = call.args[1]
        return all(map(_is_plain_index, index if type(index) is tuple else (index,)))
    if name in FACTORIES:
        return name == "tensor" or not _holds_tensor((call.args, call.kwargs))
    if name == "repeat_interleave" and len(call.args) + len(call.kwargs) == 1:
        return False
    if name in _TAKING_NUMBERS or name in VIEWS:
        return (name in ("min", "max") and len(call.args) == 2) or not _holds_tensor((call.args[1:], call.kwargs))
    if is_in_place(name):
        return name[:-1] in _TAKING_TENSORS or name in _IN_PLACE_DUNDERS or name in ("copy_", "fill_", "zero_")
    return False


def always_returns_its_argument(call: Call) -> bool:
    """Whether a call that gave back its argument when it was recorded does so for all sizes and numbers."""
    if call.returned is None or type(call.result) is not Value or call.result.tensor is None:
        return False
    name = name_of(call)
    if name in DROPOUTS:
        return not draws_random(call)
    return not call.result.tensor.varies or (name in CASTS and "memory_format" not in call.kwargs)


def keeps_rank(call: Call) -> bool:
    """Whether the rank of the result of `call` is known to be the same for all sizes and numbers."""
    name = name_of(call)
    if name == "flatten":
        return len(call.inputs()) == 1
    return not name.startswith("squeeze") and (name in _FRESH or name in VIEWS or is_in_place(name))


def _may_stand_for_an_int(value: Value) -> bool:
    info = value.tensor
    return info is not None and not info.shape and not info.dtype.is_floating_point


def _holds_tensor(nest: Any) -> bool:
    return any(value.number is None for value in values_in(nest))


def _is_plain_index(index: Any) -> bool:
    if type(index) is Value and index.tensor:
        return index.tensor.dtype not in (torch.bool, torch.uint8)
    return not _holds_tensor(index)

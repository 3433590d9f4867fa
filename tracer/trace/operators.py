"""What a call of a torch operator does. Of any other call nothing is assumed.

Arguments may come by position or keyword, or be left to their defaults.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tracer import torch_private
from tracer.trace import runtime, unstated
from tracer.trace.homes import MODULES as MODULES
from tracer.trace.homes import home_of as home_of
from tracer.trace.ir import Call, Doubt, Value, doubt_of, values_in
from tracer.trace.numbers import ARITHMETIC as ARITHMETIC
from tracer.trace.numbers import NUMBER_FUNCTIONS as NUMBER_FUNCTIONS
from tracer.trace.numbers import is_arithmetic as is_arithmetic
from tracer.trace.schemas import Facts, by_keyword, facts_named, facts_of
from tracer.trace.unstated import CASTS as CASTS
from tracer.trace.unstated import DROPOUTS as DROPOUTS
from tracer.trace.unstated import FACTORIES as FACTORIES
from tracer.trace.unstated import SIZE_READS as SIZE_READS
from tracer.trace.unstated import VALUE_READS as VALUE_READS


@dataclass(frozen=True)
class Names:
    """The names, as `name_of` gives them, of the operators that pass a test. Supports `in` alone."""

    test: Callable[[Facts], bool]
    others: frozenset[str] = frozenset()

    def __contains__(self, name: str) -> bool:
        facts = facts_named(name) or facts_named(f"special_{name}")
        return name in self.others or (facts is not None and self.test(facts))


# Pure, with a fresh result of the sizes that the arguments broadcast to.
ELEMENTWISE = Names(
    lambda facts: facts.is_pointwise and not (facts.aliases or facts.draws or is_in_place(facts.name)),
    unstated.POINTWISE,
)
# The result may share memory with an argument.
VIEWS = Names(lambda facts: facts.aliases and not is_in_place(facts.name), DROPOUTS | unstated.VIEW_ATTRIBUTES)
RESHAPING = Names(lambda facts: facts.reshapes)


def is_operator(target: Any) -> bool:
    """Whether a call of `target` can be one step, with no effects but `written_arguments` and `draws_random`."""
    return facts_of(target) is not None


def name_of(call: Call) -> str:
    """The name of the torch function, method, attribute or ATen operator that `call` uses; else ""."""
    if call.target is getattr:
        return call.args[1]
    if name := home_of(call.target)[1]:
        return name
    facts = facts_of(call.target)
    return facts.name if facts else ""


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else by_keyword(kwargs, name, default)


def is_in_place(name: str) -> bool:
    name = unstated.SPECIAL_METHODS.get(name, name)
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function of tracer's own as pure, with a fresh result."""
    vars(function)["is_tracer_kernel"] = True
    return function


def is_kernel(call: Call) -> bool:
    return type(call.target) is types.FunctionType and "is_tracer_kernel" in vars(call.target)


# Effects.

_HINTS_OF_A_WRITE = frozenset(("inplace", "running_mean", "max_norm"))


def written_arguments(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments, tensors or lists of them, that a call may write to. They may be real, or values of a trace."""
    facts = facts_of(target)
    if facts is None:
        if target is setattr or is_in_place(home_of(target)[1]):
            return list(args[:1] or kwargs.values())[:1]
        return torch_private.written_by_schema(target, args, kwargs)
    written = [parameter.given(args, kwargs) for parameter in facts.written if parameter.name != "out"]
    written.append(kwargs.get("out"))
    if "out" in facts.parameter_names:  # Some Python functions take it by position.
        written += [each["out"].given(args, {}) for each in facts.signatures if "out" in each]
    if not _HINTS_OF_A_WRITE.isdisjoint(facts.parameter_names):
        for given in facts.bind(args, kwargs):
            written += _hidden_writes(facts, given)
    return list({id(each): each for each in written if _may_be_tensors(each)}.values())


def _hidden_writes(facts: Facts, given: dict[str, Any]) -> list[Any]:
    if not _is_off(given.get("inplace", False)):
        is_identity = facts.name in ("dropout", "alpha_dropout") and not _may_draw(facts, given)
        return [] if is_identity else [given["input"]]
    if given.get("max_norm") is not None and "weight" in given:
        # F.embedding_bag still accepts its first two arguments the other way round.
        return [given["weight"], given["input"] if _is_floating(given["input"]) else None]
    if "running_mean" in given and not facts.name.endswith(("_backward", "_functional", "_no_training", "_no_update")):
        # Instance norm writes its statistics back even when it has not changed them.
        return [] if _is_off(given.get("training", True)) else [given["running_mean"], given["running_var"]]
    return []


def draws_random(call: Call) -> bool:
    """Whether an operator may advance a random generator."""
    facts = facts_of(call.target)
    if facts is None or not facts.draws:
        return False
    return any(_may_draw(facts, given) for given in facts.bind(call.args, call.kwargs))


def _may_draw(facts: Facts, given: dict[str, Any]) -> bool:
    if given.get("_random_samples") is not None:
        return False
    return not any(_is_off(given.get(switch)) for switch in ("train", "training", *_rate_names(facts)))


def _rate_names(facts: Facts) -> tuple[str, ...]:
    return ("p",) if facts.name.removesuffix("_") in DROPOUTS else ("dropout", "dropout_p")


def run_time_rates(call: Call) -> list[Value]:
    """The numbers of a trace that tell a call which share of its elements to drop."""
    facts = facts_of(call.target)
    if facts is None or not facts.draws:
        return []
    bound = [given for given in facts.bind(call.args, call.kwargs) if _may_draw(facts, given)]
    rates = (given.get(name) for given in bound for name in _rate_names(facts))
    return [rate for rate in rates if type(rate) is Value and rate.number is not None]


def is_pure(call: Call) -> bool:
    """Whether `call` is known to depend on its arguments alone and to change nothing. It may still raise."""
    if call.eager or call.writes or call.caller:
        return False
    facts = facts_of(call.target)
    if facts is None:
        if call.target is getattr:
            return call.args[1] in unstated.VIEW_ATTRIBUTES or call.args[1] in SIZE_READS
        return is_arithmetic(call) or is_kernel(call) or call.target is runtime.has_form
    if not facts.gives_tensors:
        return facts.name in SIZE_READS or facts.name in VALUE_READS
    if not facts.is_described or facts.name in unstated.UNINITIALISED or is_in_place(facts.name):
        return False
    return not draws_random(call)


def may_reject_values(call: Call) -> bool:
    """Whether an operator may raise for what a tensor holds: an index out of range, or an integer zero to divide by."""
    facts = facts_of(call.target)
    if facts is None or all(_is_floating(value) for value in call.inputs() if value.tensor):
        return False
    if facts.name.removesuffix("_") in ("div", "divide", "floor_divide", "fmod", "remainder"):
        return not all(map(_is_floating, call.outputs()))
    if facts.name in ("__getitem__", "__setitem__"):
        return _holds_tensor(call.args[1])
    takes_indices = not facts.parameter_names.isdisjoint(("index", "indices", "offsets", "target", "targets"))
    return takes_indices or facts.name.removesuffix("_") in unstated.INDEXING


# Memory.


def is_fresh(call: Call) -> bool:
    """Whether the results of `call` are known to be tensors that share memory with none from before it."""
    if call.writes or call.returned is not None or call.eager:
        return False
    facts = facts_of(call.target)
    if facts is None:
        return is_kernel(call)
    return facts.is_described and facts.gives_tensors and not facts.aliases and not is_in_place(facts.name)


def may_alias(call: Call) -> list[Value]:
    """The inputs that the results of `call` may share memory with."""
    if is_fresh(call):
        return []
    facts = facts_of(call.target)
    if facts and call.writes and not (call.eager or facts.aliases or may_reshape(call)):
        return list(call.writes)
    inputs = [value for value in call.inputs() if value.number is None]
    takes_a_model = facts and facts.name in ("__getitem__", "expand_as", "reshape_as", "to", "type_as", "view_as")
    return inputs[:1] if takes_a_model and call.args and not call.eager else inputs


def may_return_an_argument(call: Call) -> bool:
    """Whether, for some sizes, strides or numbers, a result of `call` may be the same object as an argument."""
    if is_fresh(call):
        return False
    facts = facts_of(call.target)
    if facts is None:
        return not (call.target is getattr and (call.args[1] == "data" or call.args[1] in SIZE_READS))
    return (facts.gives_tensors or bool(facts.written)) and (call.eager or facts.name not in unstated.NEW_VIEWS)


def always_returns_its_argument(call: Call) -> bool:
    """Whether a call that gave back its argument when it was recorded does so for all sizes and numbers."""
    if call.returned is None or type(call.result) is not Value or call.result.tensor is None:
        return False
    facts = facts_of(call.target)
    if facts and call.returned in call.writes:
        return True
    if facts and facts.name in DROPOUTS:
        return not draws_random(call)
    if any(value.tensor is None for value in call.inputs()) or Doubt.TYPE in doubt_of(call.inputs()):
        return False
    if facts and facts.name in CASTS and not any(type(each) is torch.memory_format for each in _arguments(call)):
        return True
    return not call.result.tensor.varies


def may_reshape(call: Call) -> bool:
    """Whether `call` may change the sizes, strides or storage of a tensor that it writes to."""
    facts = facts_of(call.target)
    if facts is None:
        is_opaque = isinstance(call.target, (torch.jit.ScriptFunction, *torch_private.OPERATOR_TYPES))
        return is_opaque or call.target is setattr or "out" in call.kwargs
    if facts.reshapes or "observer_on" in facts.parameter_names:  # Observers size their statistics on first use.
        return True
    outputs = [parameter.name for parameter in facts.written if parameter.position is None]
    if any(call.kwargs.get(name) is not None for name in ("out", *outputs)):
        return True
    return any(each["out"].given(call.args, {}) is not None for each in facts.signatures if "out" in each)


# Sizes.


def sizes_ignore_values(call: Call) -> bool:
    """Whether the sizes of the results of `call` are known not to depend on the values in any tensor."""
    facts = facts_of(call.target)
    if facts is None:
        return call.target is getattr and call.args[1] in unstated.VIEW_ATTRIBUTES
    name, count = facts.name, len(call.args) + len(call.kwargs)
    if facts.is_pointwise:
        return name != "where" or count > 1
    if is_in_place(name) and not facts.reshapes:
        return True
    if name == "__getitem__" or name == "index":
        index = argument(call.args, call.kwargs, 1, "indices")
        return all(map(_is_plain_index, index if type(index) is tuple or name == "index" else (index,)))
    if name in ("repeat_interleave", "tensor_split"):
        counts = argument(call.args, call.kwargs, 1, "repeats" if name == "repeat_interleave" else "sections")
        return counts is not None and not _holds_tensor((call.args[1:], call.kwargs))
    if name == "one_hot":
        classes = argument(call.args, call.kwargs, 1, "num_classes", -1)
        return type(classes) is int and classes >= 0
    if facts.has_data_dependent_sizes or not facts.is_described or not facts.gives_tensors:
        return False
    if name in ("einsum", "broadcast_tensors", "meshgrid", "block_diag", "cartesian_prod"):
        return all(value.tensor for value in call.inputs())
    if name in ("max", "min") and len(call.args) > 1 and count > 2:
        return not _holds_tensor(call.args[1:])  # Here a second tensor is the dimension.
    places: list[tuple[int | str, Any]] = [*enumerate(call.args), *call.kwargs.items()]
    return all(_is_in_its_place(facts, place, given) for place, given in places)


def _is_in_its_place(facts: Facts, place: int | str, given: Any) -> bool:
    """Whether an argument has no tensor that stands for a number, and no object of unknown length."""
    for value in values_in(given):
        if value.number is None and place != "generator" and not (value.tensor and place in facts.tensor_places):
            return False
    return True


def keeps_rank(call: Call) -> bool:
    """Whether the rank of the result of `call` is known to be the same for all sizes and numbers."""
    facts = facts_of(call.target)
    if facts is None:
        return call.target is getattr and call.args[1] in unstated.VIEW_ATTRIBUTES
    if facts.is_pointwise or (is_in_place(facts.name) and not facts.reshapes):
        return True
    if not facts.is_described or facts.name.removesuffix("_copy") in unstated.RANK_FOLLOWS_SIZES:
        return False
    if any(value.tensor is None and value.number is None for value in call.inputs()):
        return False
    if facts.name == "scaled_dot_product_attention":  # With empty arguments it does not broadcast the query.
        query = argument(call.args, call.kwargs, 0, "query").tensor
        return all(len(value.tensor.shape) <= len(query.shape) for value in call.inputs() if value.tensor)
    deciding = unstated.RANK_PARAMETERS & facts.parameter_names
    if not deciding or len(call.inputs()) == 1:
        return True
    return not any(values_in(given.get(name)) for given in facts.bind(call.args, call.kwargs) for name in deciding)


def _arguments(call: Call) -> tuple[Any, ...]:
    return *call.args, *call.kwargs.values()


def _is_off(switch: Any) -> bool:
    return type(switch) in (bool, int, float) and not switch


def _is_floating(tensor: Any) -> bool:
    info = tensor.tensor if type(tensor) is Value else tensor
    return isinstance(dtype := getattr(info, "dtype", None), torch.dtype) and dtype.is_floating_point


def _may_be_tensors(given: Any) -> bool:
    if type(given) is Value:
        return given.number is None
    return issubclass(type(given), torch.Tensor | list | tuple)


def _holds_tensor(nest: Any) -> bool:
    return any(value.number is None for value in values_in(nest))


def _is_plain_index(index: Any) -> bool:
    if type(index) is Value and index.tensor:
        return index.tensor.dtype not in (torch.bool, torch.uint8)
    return not _holds_tensor(index)

"""What torch's schemas and tags say of an operator, with the corrections in `unstated`. Read once for each target."""

from __future__ import annotations

import functools
import inspect
import types
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tracer import torch_private
from tracer.trace import unstated


class Parameter(NamedTuple):
    name: str
    position: int | None  # None if it is given only by keyword.
    default: Any = None
    takes_tensors: bool = False
    takes_list: bool = False  # Of tensors.
    is_written: bool = False

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.position is not None and self.position < len(args):
            return args[self.position]
        return by_keyword(kwargs, self.name, self.default)


def by_keyword(kwargs: dict[str, Any], name: str, default: Any = None) -> Any:
    """The argument for a parameter, under any of the names that torch takes for it."""
    if name in kwargs or not kwargs:
        return kwargs.get(name, default)
    wanted = "input" if name == "self" else name
    return next((given for key, given in kwargs.items() if unstated.USUAL_KEYWORDS.get(key, key) == wanted), default)


Signature = dict[str, Parameter]


@dataclass(frozen=True, slots=True)
class Facts:
    """What holds for some overload of one operator. The arguments of a call may rule it out."""

    name: str  # As ATen has it: `a + b` and `torch.add` are both "add", and `torch.linalg.norm` is "linalg_norm".
    signatures: tuple[Signature, ...]
    written: tuple[Parameter, ...]
    tensor_places: frozenset[int | str]  # The positions and keywords at which a tensor does not stand for a number.
    parameter_names: frozenset[str]
    draws: bool
    aliases: bool
    reshapes: bool
    is_pointwise: bool
    has_data_dependent_sizes: bool
    gives_tensors: bool
    is_described: bool  # Its results are what the schema says. Otherwise only the effects are known.

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[dict[str, Any]]:
        """The arguments by name, defaults included, for each overload that they may be meant for."""
        fitting = [signature for signature in self.signatures if _fits(signature, args)]
        return [{name: each.given(args, kwargs) for name, each in one.items()} for one in fitting or self.signatures]


def _fits(signature: Signature, args: tuple[Any, ...]) -> bool:
    return all(
        each.takes_list == (type(args[each.position]) in (list, tuple))
        for each in signature.values()
        if each.takes_tensors and each.position is not None and each.position < len(args)
    )


# By id, since any callable is looked up, and hashing it could run the user's code. An entry keeps its target alive.
_known: dict[int, tuple[Facts, Any]] = {}


def facts_of(target: Any) -> Facts | None:
    """None unless `target` is one of torch's operators."""
    if known := _known.get(id(target)):
        return known[0]
    facts = _read(target)
    if facts:
        _known[id(target)] = facts, target
    return facts


def _read(target: Any) -> Facts | None:
    cls = type(target)
    if cls is types.FunctionType:
        return _read_python_function(target)
    if cls is types.MethodDescriptorType or cls is types.WrapperDescriptorType:
        return facts_named(target.__name__) if target.__objclass__ is torch_private.TensorBase else None
    if cls is types.BuiltinFunctionType:
        return facts_named(target.__name__) if torch_private.is_generated(target) else None
    namespace, _, rest = torch_private.operator_name(target).partition(".")
    if namespace not in ("aten", "prims", "quantized"):
        return None
    name = rest.partition(".")[0]
    return _from_schemas(name if namespace == "aten" else f"{namespace}.{name}", torch_private.schemas_of(target))


@functools.cache
def facts_named(name: str) -> Facts | None:
    """Of the C function or method of this name."""
    name = unstated.SPECIAL_METHODS.get(name, name)
    overloads = torch_private.schemas_of(getattr(torch.ops.aten, name, None))
    if name in unstated.WITHOUT_SCHEMA or (name in unstated.READS and not overloads):
        first = Parameter("self", 0, takes_tensors=True, is_written=name == "__setitem__")
        return _combine(name, [{"self": first}], gives_tensors=name not in unstated.READS)
    return _from_schemas(name, overloads)


def _from_schemas(name: str, overloads: list[tuple[Any, Any]]) -> Facts | None:
    if not overloads or name in unstated.OUTSIDE_EFFECTS or name.startswith("_test_"):
        return None
    results = [result for schema, _ in overloads for result in schema.returns]
    gives_tensors = any("Tensor" in str(result.type) for result in results)
    is_mutable = any(schema.is_mutable for schema, _ in overloads)
    if not (gives_tensors or is_mutable or name in unstated.READS or name in unstated.ASSERTIONS):
        return None
    return _combine(
        name,
        [_signature_of_schema(schema) for schema, _ in overloads],
        tags=frozenset(tag.name for _, tags in overloads for tag in tags),
        aliases=any(result.alias_info and not result.alias_info.is_write for result in results),
        gives_tensors=gives_tensors,
    )


def _signature_of_schema(schema: Any) -> Signature:
    signature = {}
    for position, formal in enumerate(schema.arguments):
        kind = str(formal.type)
        signature[formal.name] = Parameter(
            formal.name,
            None if formal.kwarg_only else position,
            formal.default_value,
            takes_tensors="Tensor" in kind,
            takes_list="Tensor" in kind and "List" in kind,
            is_written=formal.is_write,
        )
    return signature


def _read_python_function(function: Any) -> Facts | None:
    if not torch_private.is_torch_function(function):
        return None
    name = function.__name__
    if any(function is method for method in vars(torch.Tensor).values()):
        if name.startswith("__") or name in ("pow", "pow_"):  # These only forward their operands.
            return facts_named(name)
        if name not in unstated.PYTHON_METHODS:
            return None
    elif not (vars(F).get(name) is function or vars(torch.functional).get(name) is function):
        return None
    elif name in unstated.OUTSIDE_EFFECTS or not _is_overridable(function):
        return None
    name = name.lstrip("_")
    while branch := torch_private.branch_of(function):
        function = branch
    namesake = facts_named(name)
    tags = {
        "nondeterministic_seeded": name in unstated.PYTHON_DRAWS or (namesake and namesake.draws),
        "dynamic_output_shape": namesake and namesake.has_data_dependent_sizes,
        "pointwise": namesake and namesake.is_pointwise,
    }
    return _combine(
        name,
        [_signature_of_function(function)],
        tags=frozenset(tag for tag, holds in tags.items() if holds),
        aliases=bool(namesake and namesake.aliases),
    )


def _is_overridable(function: Any) -> bool:
    if function.__name__ in unstated.FORWARDERS or torch_private.branch_of(function):
        return True
    is_ours = function.__module__ in ("torch.nn.functional", "torch.functional", torch_private.LOW_RANK_MODULE)
    return is_ours and "handle_torch_function" in function.__code__.co_names


def _signature_of_function(function: Any) -> Signature:
    signature = {}
    for position, formal in enumerate(inspect.signature(function).parameters.values()):
        signature[formal.name] = Parameter(
            formal.name,
            None if formal.kind is formal.KEYWORD_ONLY else position,
            None if formal.default is formal.empty else formal.default,
            takes_tensors=position == 0 or "Tensor" in str(formal.annotation),
        )
    return signature


def _combine(
    name: str,
    signatures: list[Signature],
    tags: frozenset[str] = frozenset(),
    aliases: bool = False,
    gives_tensors: bool = True,
) -> Facts:
    parameters = [each for signature in signatures for each in signature.values()]
    names = frozenset(each.name for each in parameters)
    tensors = [each for each in parameters if each.takes_tensors]
    places: set[int | str] = {each.name for each in tensors}
    places.update(("input", "out") if "self" in names else ("out",))
    places.update(each.position for each in tensors if each.position is not None)
    base = name if name.endswith("__") else name.removesuffix("_")
    if base != name and (functional := facts_named(base)) and functional.is_pointwise:
        tags |= {"pointwise"}  # Some in-place forms lack the tag.
    is_pointwise = "pointwise" in tags and "reduction" not in tags and gives_tensors
    return Facts(
        name,
        tuple(signatures),
        written=tuple({(each.name, each.position): each for each in parameters if each.is_written}.values()),
        tensor_places=frozenset(places),
        parameter_names=names,
        draws="nondeterministic_seeded" in tags or "generator" in names or unstated.is_random_primitive(name),
        aliases=aliases or base in unstated.ALIASING,
        reshapes="inplace_view" in tags or name in unstated.RESHAPING,
        is_pointwise=is_pointwise or base in unstated.POINTWISE,
        has_data_dependent_sizes="dynamic_output_shape" in tags or name in unstated.DATA_DEPENDENT_SIZES,
        gives_tensors=gives_tensors,
        is_described="core" in tags or unstated.is_described(name),
    )

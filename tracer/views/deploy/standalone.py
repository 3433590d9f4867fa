"""The helpers that a saved trace carries, in place of those that it would import from tracer.

The source of each is copied into the file, so it may use only torch, the built-ins and the helpers that it names.
"""

from __future__ import annotations

import collections
import functools
import importlib
import json
import linecache
import pathlib
import sys
from typing import Any

import torch


class Miss(Exception):
    """These inputs take another path through the program than the one that was traced."""


def check(condition: Any) -> None:
    if not condition:
        raise Miss(failed_line())


def check_equal(found: Any, expected: Any) -> None:
    if type(found) is not type(expected) or repr(found) != repr(expected):
        raise Miss(f"{failed_line()}, which found {found!r}")


def failed_line() -> str:
    frame = sys._getframe(2)
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() or f"line {frame.f_lineno}"
    return f"these inputs take another path than the traced ones, at {line}"


def check_weights(weights: Any, names: list[str]) -> None:
    if missing := [name for name in names if name not in weights]:
        raise KeyError(f"the weights lack {len(missing)} of {len(names)}, such as {missing[:3]}. Pass trace.weights().")


def check_input(name: str, tensor: Any, dtype: torch.dtype, shape: list[int | None]) -> None:
    """A size of None may vary."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    sizes_fit = all(wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=False))
    if tensor.dtype != dtype or tensor.ndim != len(shape) or not sizes_fit:
        raise ValueError(f"{name} was traced as {dtype} {shape}, but is {tensor.dtype} {list(tensor.shape)}")


def same(found: Any, expected: Any) -> bool:
    return type(found) is type(expected) and repr(found) == repr(expected)


def built_in_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ in ("builtins", "collections", "types"))


def instance_dict(thing: Any) -> dict[str, Any]:
    return object.__getattribute__(thing, "__dict__")


def write_attributes(thing: Any, attributes: dict[str, Any], deleted: Any = ()) -> Any:
    for name, attribute in attributes.items():
        if hasattr(thing, "__dict__") and type(getattr(type(thing), name, None)).__name__ != "member_descriptor":
            vars(thing)[name] = attribute
        else:
            object.__setattr__(thing, name, attribute)
    for name in deleted:
        object.__delattr__(thing, name)
    return thing


def write_items(thing: Any, items: Any) -> None:
    base = built_in_base(type(thing))
    base.clear(thing)
    if issubclass(base, dict):
        for key, item in items:
            base.__setitem__(thing, key, item)
    else:
        (base.update if base is set else base.extend)(thing, items)


def new(cls: Any, items: Any = (), setting: Any = None, /, **attributes: Any) -> Any:
    """An instance with these items and attributes. Its constructor ran when the trace was recorded."""
    base = built_in_base(cls)
    if base.__name__ in ("tuple", "frozenset", "frozendict"):
        return write_attributes(base.__new__(cls, items), attributes)
    made = base.__new__(cls)
    if setting is not None:  # A defaultdict's factory, or a deque's length.
        base.__init__(made, *([setting] if issubclass(base, dict) else [(), setting]))
    if items:
        write_items(made, items.items() if type(items) is dict else items)
    return write_attributes(made, attributes)


def new_output(cls: Any, /, **fields: Any) -> Any:
    return new(cls, {name: field for name, field in fields.items() if field is not None}, **fields)


@functools.cache
def find_class(module: str, name: str, base: Any, fields: tuple[str, ...] = ()) -> Any:
    """The class itself if it is installed. If not, one of the same name that holds the same items and attributes."""
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        members: dict[str, Any] = {"__module__": module, "__qualname__": name}
    if base is collections.OrderedDict:  # As in a ModelOutput, a position selects an item too.
        members["__getitem__"] = lambda self, key: (
            tuple(self.values())[key]
            if isinstance(key, int | slice) and key not in [*self]
            else base.__getitem__(self, key)
        )
    parent = collections.namedtuple("Fields", fields, rename=True, module=module) if fields else base
    return type(name.rpartition(".")[2], (parent,), members)


def read_weights(path: Any, needs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Those of the needed tensors that a safetensors file has."""
    weights = {}
    with open(path, "rb") as file:
        start, size = 8 + int.from_bytes(file.read(8), "little"), pathlib.Path(path).stat().st_size
        if start > size or file.read(1) != b"{":
            raise ValueError(f"{path} is not a safetensors file, or is cut short")
        header = json.loads(b"{" + file.read(start - 9))
        for name in header.keys() & needs.keys():
            dtype, entry = needs[name][0], header[name]
            first, end = entry["data_offsets"]
            if entry["dtype"] != safetensors_name(dtype):
                raise ValueError(f"{name} in {path} is {entry['dtype']}, but was traced as {dtype}")
            if start + end > size:
                raise ValueError(f"{path} is cut short")
            file.seek(start + first)
            file.readinto(data := bytearray(end - first))
            flat = torch.frombuffer(data, dtype=dtype).clone() if data else torch.empty(0, dtype=dtype)
            weights[name] = flat.view(entry["shape"])
    return weights


def safetensors_name(dtype: torch.dtype) -> str:
    """`F32`, `BF16`, `I64`, `F8_E4M3` and so on."""
    name = str(dtype).removeprefix("torch.").removesuffix("fn")
    for long, short in (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        name = name.replace(long, short)
    return name.upper()


def prepare_weights(weights: Any, needs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The weights, from a file or a mapping, laid out as they were when traced."""
    if not hasattr(weights, "keys"):
        weights = read_weights(weights, needs)
    if missing := [name for name in needs if name not in weights]:
        raise KeyError(f"the weights lack {len(missing)} of {len(needs)}, such as {missing[:3]}")
    prepared = {}
    for name, (dtype, shape, strides, device) in needs.items():
        check_input(name, weights[name], dtype, list(shape))
        tensor = prepared[name] = weights[name].to(device)
        if tensor.stride() != strides:
            unexpanded = tensor[tuple(slice(None if stride else 1) for stride in strides)]
            laid_out = torch.empty_strided(unexpanded.shape, strides, dtype=dtype, device=device)
            prepared[name] = laid_out.copy_(unexpanded).expand(shape)
    return prepared


def run_first_fitting(paths: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each path names the inputs and weights that it writes to before a check. They are put back if it fails."""
    reasons = []
    for takes, unpack, run, written_inputs, written_weights in paths:
        inputs = unpack(args, kwargs)
        if inputs is None:
            reasons.append(f"takes ({takes})")
            continue
        written = [tensor.detach() for tensor in (*(inputs[place] for place in written_inputs), *written_weights)]
        copies = [tensor.clone() for tensor in written]
        try:
            return run(*inputs)
        except Miss as miss:
            reasons.append(f"stops, as {miss}")
        for tensor, copy in zip(written, copies, strict=True):
            tensor.copy_(copy)
    remedy = "Pass them as they were traced, keywords in the same order, or trace such a call and save again."
    listed = "".join(f"\n  path {number} {reason}" for number, reason in enumerate(reasons, start=1))
    raise Miss(f"no saved path fits these arguments. {remedy}{listed}")

"""Making `generate` go through the jit where it does not call the wrapper itself."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch

from tracer.frontend.wrappers import JitModule, jit_of, module_wrapper, wrap_into


def overrides(original: Any) -> dict[str, Any]:
    """Members for the class of a module's wrapper."""
    if "transformers" not in sys.modules:
        return {}
    if _is_generator_class(original):
        return {"get_encoder": _jitting_the_encoder(original)} if hasattr(original, "get_encoder") else {}
    is_method = inspect.isfunction(inspect.getattr_static(original, "generate", None))
    return {"generate": _jitting_inner_generators(original)} if is_method else {}


def _is_generator_class(cls: type) -> bool:
    generation = sys.modules.get("transformers.generation.utils")
    return generation is not None and issubclass(cls, generation.GenerationMixin)


def _jitted_part(wrapper: Any, role: str, module: Any) -> Any:
    if isinstance(module, JitModule) or not isinstance(module, torch.nn.Module):
        return module
    parts = wrapper._wrapper_state.parts
    if role not in parts or parts[role].__wrapped__ is not module:
        parts[role] = wrap_into(jit_of(wrapper), module)
    return parts[role]


def _jitting_the_encoder(original: Any) -> Any:
    """`generate` calls the wrapper for each step, but the encoder directly."""

    @functools.wraps(original.get_encoder)
    def get_encoder(self: Any, *args: Any, **kwargs: Any) -> Any:
        encoder = self.__wrapped__.get_encoder(*args, **kwargs)
        return self if encoder is self.__wrapped__ else _jitted_part(self, "encoder", encoder)

    return get_encoder


def _jitting_inner_generators(original: Any) -> Any:
    """For a module that hands `generate` on to a model inside it, as adapters do."""

    @functools.wraps(original.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        return original.generate(_twin_of(self), *args, **kwargs)

    return generate


class _Twin(JitModule):
    """A second wrapper of a module, through which each generating submodule is found jitted."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        cls: Any = self.__class__
        found = cls.__getattr__(self, name)  # An adapter passes it on to a submodule, which it must find here.
        if not (isinstance(found, torch.nn.Module) and any(_is_generator_class(type(m)) for m in found.modules())):
            return found
        part = _jitted_part(self, name, found)
        return part if _is_generator_class(type(found)) else _twin_of(part)


def _twin_of(wrapper: JitModule) -> _Twin:
    return module_wrapper(_Twin, wrapper._wrapper_state)

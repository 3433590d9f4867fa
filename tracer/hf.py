"""Making `generate` go through the jit where it does not call the wrapper itself."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch

from tracer.frontend.wrappers import JitModule, jit_of, wrap_into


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


def _jitted_part(wrapper: Any, role: Any, module: torch.nn.Module) -> Any:
    if isinstance(module, JitModule):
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
        return original.generate(_leading_to_generators(self, self, ()), *args, **kwargs)

    return generate


def _leading_to_generators(module: Any, wrapper: Any, path: tuple[str, ...]) -> Any:
    """`module`, or a twin with the same attributes through which each generating submodule is found jitted."""
    if _is_generator_class(type(module)):
        return _jitted_part(wrapper, path, module)
    if not any(_is_generator_class(type(inner)) for inner in module.modules()):
        return module
    cls: Any = type(module)
    twin = object.__new__(_twin_class(cls))
    object.__setattr__(twin, "__dict__", vars(module))
    object.__setattr__(twin, "_place", (wrapper, path))
    if isinstance(module, JitModule):
        object.__setattr__(twin, "_wrapper_state", module._wrapper_state)
    return twin


@functools.lru_cache(maxsize=32)
def _twin_class(cls: Any) -> Any:
    def __getattr__(self: Any, name: str) -> Any:
        found, (wrapper, path) = cls.__getattr__(self, name), self._place
        return _leading_to_generators(found, wrapper, (*path, name)) if isinstance(found, torch.nn.Module) else found

    return type(cls)(cls.__name__, (cls,), {"__slots__": ("_place",), "__getattr__": __getattr__})

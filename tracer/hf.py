"""What tracer knows of transformers."""

from __future__ import annotations

import functools
from typing import Any

from tracer.frontend.wrappers import family_of, wrap_into


def overrides(model_class: Any) -> dict[str, Any]:
    """Members for the wrapper of a model. `generate` calls the wrapper for each step, but the encoder directly."""
    if not hasattr(model_class, "get_encoder"):
        return {}

    @functools.wraps(model_class.get_encoder)
    def get_encoder(self: Any, *args: Any, **kwargs: Any) -> Any:
        encoder = self.__wrapped__.get_encoder(*args, **kwargs)
        if encoder is self.__wrapped__:
            return self
        parts = self._jit.parts
        if "encoder" not in parts or parts["encoder"].__wrapped__ is not getattr(encoder, "__wrapped__", encoder):
            parts["encoder"] = wrap_into(family_of(self), encoder)
        return parts["encoder"]

    return {"get_encoder": get_encoder}

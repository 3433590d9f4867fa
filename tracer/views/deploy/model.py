"""Every path of a wrapper as one Python file, with its weights beside it."""

from __future__ import annotations

import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tracer.pretty import format_name
from tracer.pytree.contents import is_readable
from tracer.trace import Trace
from tracer.trace.ir import Check, Value
from tracer.trace.source import INDENT
from tracer.views.deploy import safetensors, standalone
from tracer.views.deploy.files import draft_of
from tracer.views.deploy.script import Loader, Script
from tracer.views.dry_run import written_memory
from tracer.views.guards import brief_guards
from tracer.views.stages import before_backend, for_another_process

_DOCSTRING = '''"""A model saved by tracer. `load()` returns it as a function, and needs only torch.

The function takes the arguments that the model took. It runs the first path below whose guards and checks hold for
them, and raises `Miss` if there is none.
"""'''
_LOAD = '''def load(weights=None):
    """`weights` is a safetensors file, by default the one beside this file, or a mapping such as a `state_dict()`."""
    weights = prepare_weights(pathlib.Path(__file__).with_suffix(".safetensors") if weights is None else weights, NEEDS)
    paths = [{paths}]
    return lambda *args, **kwargs: run_first_fitting(paths, args, kwargs)'''


def save_model(traces: Sequence[Trace], path: Path, *, overwrite: bool) -> None:
    """The saved function tries `traces` in this order."""
    script = Script(["Miss", "prepare_weights", "run_first_fitting"])
    loaders = [_PathLoader(trace, script) for trace in traces]
    functions = [loader.text(f"path_{number}") for number, loader in enumerate(loaders, start=1)]
    _refuse_shared_memory(script.weights, [tensor for loader in loaders for tensor in loader.written_weights])
    needs = [f"{INDENT}{name!r}: {_layout_of(tensor)}," for name, tensor in script.weights.items()]
    load = _LOAD.format(paths=", ".join(f"path_{number + 1}(weights)" for number in range(len(loaders))))
    table = "\n".join(["# The dtype, shape, strides and device of each weight.", "NEEDS = {", *needs, "}"])
    text = script.text(_DOCSTRING, [load, *functions, table])
    with (
        draft_of(path, overwrite=overwrite) as code,
        draft_of(path.with_suffix(".safetensors"), overwrite=overwrite) as weights,
    ):
        code.write_text(text, encoding="utf-8")
        safetensors.write_tensors(weights, script.weights)


class _PathLoader(Loader):
    """One path. It leaves nothing but tensors to the weights."""

    def __init__(self, trace: Trace, script: Script) -> None:
        assert trace.guards is not None
        self._guards = trace.guards
        trace = before_backend(trace)
        super().__init__(for_another_process(trace, trace.state)[0], script)
        self.written_weights = [trace.state[value] for value in written_memory(trace.steps) if value in trace.state]

    def text(self, name: str) -> str:
        try:
            unpack = self._guards.argument_source()
        except ValueError as error:
            remedy = (
                "Pass what varies as tensors or numbers. If it varies no longer, call tracer.reset and trace again."
            )
            raise ValueError(f"cannot save {self.trace.name}: {error}. {remedy}") from None
        undone = self._written_before_a_check()
        places = [place for place, value in enumerate(self.trace.inputs) if value in undone]
        state = ", ".join(self.source.names[value] for value in self.trace.state if value in undone)
        takes = "; ".join(line for line in brief_guards(self._guards) if ": " in line and not line.startswith("state:"))
        weights, guard = self.weights_name, self.names.fresh("guard")
        body = [
            *self.bindings,
            "",
            *self.function(),
            "",
            f"def {guard}():",  # It keeps the names that `unpack` uses apart from the trace's.
            *textwrap.indent(unpack.strip(), INDENT).split("\n"),
            f"{INDENT}return unpack",
            "",
            f"return {takes!r}, {guard}(), {self.source.name}, {places}, [{state}]",
        ]
        return "\n".join([f"def {name}({weights}):", *(line and INDENT + line for line in body)])

    def _written_before_a_check(self) -> set[Value]:
        steps = self.trace.steps
        last = max((place for place, step in enumerate(steps) if isinstance(step, Check)), default=0)
        return {value for value in written_memory(steps[:last]) if value.tensor}

    def bind_class(self, name: str, cls: type) -> list[str] | None:
        """A class that only holds results is imported if it can be, and imitated if not."""
        package = cls.__module__.partition(".")[0]
        if package == "torch" or (package in sys.stdlib_module_names and package != "__main__") or not is_readable(cls):
            return None
        base, fields = standalone.built_in_base(cls), getattr(cls, "_fields", None) if issubclass(cls, tuple) else None
        found = f"{cls.__module__!r}, {cls.__qualname__!r}, {base.__module__}.{base.__name__}".replace("builtins.", "")
        return [f"{name} = {self.helper('find_class')}({found}{f', {fields!r}' if fields else ''})"]

    def add_weight(self, thing: Any, path: str) -> str:
        if not (isinstance(thing, torch.Tensor) and safetensors.can_store(thing)):
            raise ValueError(
                f"cannot save {self.trace.name}: it uses {path}, {format_name(thing)}, which is no plain tensor and "
                "cannot be imported. Use trace.save(path) and trace.weights(), which leave such objects to you."
            )
        return super().add_weight(thing, path)


def _layout_of(tensor: torch.Tensor) -> str:
    return f"({tensor.dtype}, {tuple(tensor.shape)}, {tensor.stride()}, {str(tensor.device)!r})"


def _refuse_shared_memory(weights: dict[str, torch.Tensor], written: list[Any]) -> None:
    """Loading gives each weight memory of its own."""
    holders = Counter(tensor.untyped_storage() for tensor in weights.values())
    for name, tensor in weights.items():
        if holders[tensor.untyped_storage()] > 1 and any(tensor is other for other in written):
            raise ValueError(
                f"cannot save {name}, which is written to and shares memory with another weight. Clone it."
            )

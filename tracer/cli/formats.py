"""The files that `tracer export` writes, and how each is run."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any, Protocol

import torch

from tracer import pytree
from tracer.cli.output import CommandError, gist
from tracer.cli.samples import Inputs
from tracer.trace.names import Names

CHECKS_HOLD = "checks_hold"
_LARGEST_ONNX = 2**31
_FIRST_PYTHON_WITHOUT_RUNTIME = (3, 15)


class Refused(Exception):
    """The file says that it does not hold for these inputs."""


class Format(Protocol):
    checks_as_output: bool
    runs_in: str

    def write(self, program: torch.export.ExportedProgram, path: Path) -> None:
        """Write the file, and load it again for `run`."""

    def run(self, inputs: Inputs) -> list[Any]:
        """The outputs of the file, or `Refused`."""

    def describe(self) -> list[str]:
        """What its user must know."""


class Pt2:
    checks_as_output, runs_in = False, ""

    def write(self, program: torch.export.ExportedProgram, path: Path) -> None:
        with path.open("wb") as file:
            torch.export.save(program, file)
        self._module = torch.export.load(path).module()

    def run(self, inputs: Inputs) -> list[Any]:
        try:
            return pytree.tree_leaves(self._module(**inputs))
        except (AssertionError, RuntimeError) as error:
            raise Refused(gist(error)) from error

    def describe(self) -> list[str]:
        return []


class Onnx:
    """ONNX has no assertions, so the checks become the last output."""

    checks_as_output, runs_in = True, ", in ONNX Runtime"

    def __init__(self) -> None:
        try:
            self._runtime, self._onnx, _ = map(importlib.import_module, ("onnxruntime", "onnx", "onnxscript"))
        except ImportError as error:
            if error.name == "onnxruntime" and sys.version_info >= _FIRST_PYTHON_WITHOUT_RUNTIME:
                raise CommandError(
                    "an ONNX file is verified in onnxruntime, which has no build for Python 3.15. "
                    "Run this command under Python 3.14, or write a .pt2 file."
                ) from error
            raise CommandError(f"ONNX needs {error.name}. Run: pip install onnx onnxruntime onnxscript") from error

    def write(self, program: torch.export.ExportedProgram, path: Path) -> None:
        if sum(weight.nbytes for weight in program.state_dict.values()) >= _LARGEST_ONNX:
            raise CommandError(
                "an ONNX file holds at most 2 GB of weights. Pass --dtype float16, or write a .pt2 file."
            )
        converted = torch.onnx.export(program, dynamo=True, output_names=_output_names(program), verbose=False)
        assert converted is not None
        model = converted.model_proto
        self._require_equal_sizes(model.graph)
        path.write_bytes(model.SerializeToString())
        options = self._runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        self._session = self._runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def _require_equal_sizes(self, graph: Any) -> None:
        """Torch gives one name to sizes that it takes to be equal, but ONNX Runtime does not compare them."""
        make_node = self._onnx.helper.make_node
        names = Names(
            [*(name for node in graph.node for name in node.output), *(item.name for item in graph.initializer)]
        )

        def add(operator: str, *operands: str, **attributes: int) -> str:
            graph.node.append(make_node(operator, operands, [name := names.fresh("size_check")], **attributes))
            return name

        holds = names.fresh("traced_checks")
        for holder in (*graph.node, *graph.initializer):
            if hasattr(holder, "output"):
                holder.input[:] = [holds if name == CHECKS_HOLD else name for name in holder.input]
                holder.output[:] = [holds if name == CHECKS_HOLD else name for name in holder.output]
            elif holder.name == CHECKS_HOLD:
                holder.name = holds
        first: dict[str, str] = {}
        for given in graph.input:
            for dim, size in enumerate(given.type.tensor_type.shape.dim):
                if size.dim_param:
                    found = add("Squeeze", add("Shape", given.name, start=dim, end=dim + 1))
                    if first.setdefault(size.dim_param, found) != found:
                        holds = add("And", holds, add("Equal", first[size.dim_param], found))
        graph.node.append(make_node("Identity", [holds], [CHECKS_HOLD]))

    def run(self, inputs: Inputs) -> list[Any]:
        try:
            feeds = {given.name: inputs[given.name].numpy() for given in self._session.get_inputs()}
            *outputs, checks_hold = self._session.run(None, feeds)
        except Exception as error:
            raise Refused(gist(error)) from error
        if not checks_hold:
            raise Refused(f"{CHECKS_HOLD} is false")
        return [torch.as_tensor(output) for output in outputs]

    def describe(self) -> list[str]:
        return [f"Its last output is {CHECKS_HOLD}. Where that is false, the others must not be used."]


def _output_names(program: torch.export.ExportedProgram) -> list[str]:
    """The keys of the result. Outputs that are None do not reach the file."""
    outputs = program.graph_signature.user_outputs
    result, _ = program.call_spec.out_spec.unflatten(outputs)
    names = Names([CHECKS_HOLD, *map(str, program.graph_signature.user_inputs)])
    keys = (key for key, output in pytree.flatten_keys(result).items() if output is not None)
    return [*(names.fresh(key or "output") for key in keys), CHECKS_HOLD]


FORMATS: dict[str, type[Format]] = {".pt2": Pt2, ".onnx": Onnx}

"""The commands and their options."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tracer import backends
from tracer.cli.bench import bench
from tracer.cli.check import check
from tracer.cli.export import export
from tracer.cli.show import show


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tracer",
        description="Trace, check, time or export a Hugging Face model, on sample inputs that tracer makes for it.",
        epilog="example: tracer show sentence-transformers/all-MiniLM-L6-v2",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    add = _command(commands, show, "print the model's trace, with repeated layers folded", backend="python")
    add("--full", action="store_true", help="print every line, exactly as it runs")
    add("--module", metavar="PATH", help="only this submodule, such as encoder.layer.0")
    add("--guards", action="store_true", help="also list every guard")
    add("--profile", action="store_true", help="also give time and memory by module and by operation")
    add("--html", metavar="FILE", type=Path, help="also write the whole trace as a page that folds by module")
    add("--force", action="store_true", help="replace FILE if it exists")

    add = _command(commands, check, "compare with eager over several sizes; exit with 1 if they differ")
    add(
        "--tolerance", type=_tolerance, help="as a share of each output's largest value (default: by dtype and backend)"
    )

    add = _command(commands, bench, "time eager, tracer and, on request, torch.compile")
    add("--compile", action="store_true", help="time torch.compile too, which may take minutes to warm up")
    add("--seconds", type=_positive(float), default=2.0, help="how long to time each (default: %(default)s)")

    add = _command(commands, export, "write the model as .pt2 or .onnx, and compare the file with eager", backend=None)
    add("file", metavar="FILE", type=Path, help="a name that ends in .pt2 or .onnx")
    add("--force", action="store_true", help="replace FILE if it exists")
    return parser.parse_args(argv)


def _command(commands: Any, run: Callable[..., int], summary: str, backend: str | None = "auto") -> Callable[..., Any]:
    """Adds a command with the options that all of them have. Returns the function that adds more."""
    parser = commands.add_parser(run.__name__, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(run=run)
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a local folder")
    add = parser.add_argument_group("model and inputs").add_argument
    add("--batch", type=_positive(int), default=1, help="rows of input (default: %(default)s)")
    add("--length", type=_positive(int), default=16, help="tokens, or tenths of a second (default: %(default)s)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="(default: %(default)s)")
    if backend:
        add("--backend", type=_backend, default=backend, help="auto, python, inductor, ... (default: %(default)s)")
    add("--threads", type=_positive(int), help="for torch's kernels (default: torch's choice)")
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with the model")
    return parser.add_argument


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above zero, not {text}")
        return kind(text)

    return number


def _tolerance(text: str) -> float:
    try:
        if float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number from zero up, such as 1e-4, not {text}")


def _backend(name: str) -> str:
    try:
        backends.check_backend(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name

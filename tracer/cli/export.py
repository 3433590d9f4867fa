"""`tracer export`."""

from __future__ import annotations

import argparse
import contextlib
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tracer
from tracer import pytree, torch_private
from tracer.cli.compare import TOLERANCES, largest_gap
from tracer.cli.formats import FORMATS, Format, Refused
from tracer.cli.loading import load
from tracer.cli.output import CommandError, gist, progress, quietly, reporting
from tracer.cli.samples import Inputs, Samples, Size, label_of
from tracer.frontend.deploy import trace_for
from tracer.views.deploy import files
from tracer.views.deploy.export import export_trace
from tracer.views.deploy.flat import flatten
from tracer.views.listing import Listing


class _Row(NamedTuple):
    inputs: str
    gap: float | None  # None if the file refuses these inputs.
    note: str


class _Differs(Exception):
    """The draft is not to be kept."""


def export(options: argparse.Namespace) -> int:
    path: Path = options.file
    if path.suffix not in FORMATS:
        raise CommandError(f"cannot tell which format {path} is to have. End its name in {' or '.join(FORMATS)}.")
    with reporting(OSError):  # Before the wait for the model.
        files.check_writable(path, overwrite=options.force, how_to_overwrite="--force")
    kind = FORMATS[path.suffix]()
    model, tolerance = load(options), TOLERANCES[options.dtype]
    name, batch, length = type(model).__name__, options.batch, options.length
    samples = Samples(model, Size(batch, length))
    traced = [Size(batch + more, max(1, length - 2 * (3 - more)), padded=True) for more in (1, 2, 3)]
    unseen = [
        Size(batch + 4, max(1, length - 1), padded=True),
        Size(batch + 5, max(1, length - 3)),
        Size(batch, length),
    ]
    rows: list[_Row] = []
    try:
        with reporting(OSError), files.draft_of(path, overwrite=options.force) as draft:
            with progress(f"exporting {name}") as advance, quietly():
                _write(model, [samples(size) for size in traced], kind, draft)
                advance(0.8)
                rows = [
                    _verify(model, kind, samples(size), size, seed) for seed, size in enumerate([traced[-1], *unseen])
                ]
            if rows[0].gap is None or any(row.gap and row.gap > tolerance for row in rows):
                raise _Differs
    except _Differs:
        _report(rows, f"The export of {name} does not match eager within {tolerance:g}, so {path} was not written.")
        return 1
    _report(rows, f"Wrote {path}. It matches eager within {tolerance:g}{kind.runs_in}.", *kind.describe())
    return 0


def _write(model: Any, calls: list[Inputs], kind: Format, draft: Path) -> None:
    """Libraries avoid branches on values when told that they are being exported, so fewer inputs fail a check."""
    problem = None
    for context in (torch_private.announcing_export, contextlib.nullcontext):
        try:
            fast = tracer.jit(model, backend="python")
            with context():
                for inputs in calls:
                    fast(**inputs)
                arguments = (), calls[-1]
                program = export_trace(trace_for(fast, arguments), arguments, checks_as_output=kind.checks_as_output)
            break
        except Exception as error:
            problem = error
    else:
        raise CommandError(f"cannot export {type(model).__name__}: {' '.join(str(problem).split())[:500]}") from problem
    try:
        kind.write(program, draft)
    except (OSError, CommandError):
        raise
    except Exception as error:
        cause = error.__cause__ or error
        raise CommandError(f"cannot write {type(model).__name__} in this format: {gist(cause)}.") from error


def _verify(model: Any, kind: Format, inputs: Inputs, size: Size, seed: int) -> _Row:
    label = label_of(inputs, size)
    try:
        torch.manual_seed(seed)
        expected = pytree.tree_leaves(flatten(model(**inputs), "the result"))
    except Exception as error:
        return _Row(label, None, f"skipped, since eager fails: {gist(error)}")
    try:
        torch.manual_seed(seed)
        found = kind.run(inputs)
    except Refused as refusal:
        return _Row(label, None, f"refused: {refusal}")
    gap = largest_gap(*([leaf for leaf in leaves if _is_data(leaf)] for leaves in (expected, found)))
    return _Row(label, gap.size, gap.where if math.isinf(gap.size) else "")


def _is_data(leaf: Any) -> bool:
    """Eager's ints do not tell whether they follow a size, so they cannot be matched with the file's."""
    return isinstance(leaf, torch.Tensor) and (leaf.dim() > 0 or leaf.is_floating_point())


def _report(rows: list[_Row], *ending: str) -> None:
    width = max(len(row.inputs) for row in rows)
    lines = [f"{'inputs':{width + 2}}  largest difference"]
    for inputs, gap, note in rows:
        size = "" if gap is None else f"{gap:.1e}  " if gap else "none"
        lines.append(f"  {inputs:{width}}  {size}{note}".rstrip())
    Listing.of_text("export", "table", [*lines, *ending]).show()

"""The command line: `tracer show`, `check`, `bench` and `export`. See docs/cli.md."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch

from tracer.cli.arguments import parse
from tracer.cli.output import CommandError
from tracer.views.rows import printable

FAILED, INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    options = parse(argv)
    if options.threads:
        torch.set_num_threads(options.threads)
    try:
        with torch.no_grad():
            return options.run(options)
    except CommandError as error:
        print(f"tracer: {printable(str(error))}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED

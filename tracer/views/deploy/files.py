"""Writing files whole or not at all."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


def check_writable(path: Path, *, overwrite: bool, how_to_overwrite: str = "overwrite=True") -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}. Create it first.")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass {how_to_overwrite}.")


@contextlib.contextmanager
def draft_of(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """A file to write, which takes the place of `path` if the block ends without an exception."""
    check_writable(path, overwrite=overwrite)
    if path.exists() and not path.is_file():  # A device or a pipe is written to, never replaced.
        yield path
        return
    target = path.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part{path.suffix}")
    try:
        yield draft
        check_writable(path, overwrite=overwrite)  # Writing may have taken minutes.
        draft.replace(target)
    except OSError as error:
        if not error.strerror:
            raise
        raise type(error)(f"cannot write {path}: {error.strerror}.") from error
    finally:
        draft.unlink(missing_ok=True)


def write_file(name: str | os.PathLike[str], text: str, *, overwrite: bool) -> None:
    with draft_of(Path(name), overwrite=overwrite) as draft:
        draft.write_text(text, encoding="utf-8")

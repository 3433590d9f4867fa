"""Writing a file whole or not at all."""

from __future__ import annotations

import os
import uuid
from pathlib import Path


def check_writable(path: Path, *, overwrite: bool, how_to_overwrite: str = "overwrite=True") -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}. Create it first.")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass {how_to_overwrite}.")


def write_file(name: str | os.PathLike[str], text: str, *, overwrite: bool) -> None:
    path = Path(name)
    check_writable(path, overwrite=overwrite)
    if path.exists() and not path.is_file():  # A device or a pipe is written to, never replaced.
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror or error}.") from error
    finally:
        draft.unlink(missing_ok=True)

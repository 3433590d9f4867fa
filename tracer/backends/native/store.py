"""Machine code on disk. Whatever goes wrong here costs only the time to compile again."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

_DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("TRACER_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tracer")


@functools.cache
def sources_digest() -> str:
    """Stands for the Python that writes the kernels, so that no other version's code is ever loaded."""
    backends = Path(__file__).parent.parent
    files = sorted(file for part in ("native", "kernels") for file in (backends / part).glob("*.py*"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@contextlib.contextmanager
def ignoring_system_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # Not the system's: a signal handler raised it, as TimeoutError often is.
            raise


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    """The code stored under `name`, unless it is missing, damaged or another user's."""
    with ignoring_system_errors(), open(folder() / name, "rb") as file:
        seal, code = file.read(_DIGEST_BYTES), file.read()
        if os.fstat(file.fileno()).st_uid in (os.getuid(), 0) and seal == _seal(name, code):
            return code
    return None


def write(name: str, code: bytes) -> None:
    """Other processes see the whole file or none of it."""
    draft = folder() / f"{name}.{os.getpid()}.{threading.get_ident()}"
    try:
        with ignoring_system_errors():
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
                file.write(_seal(name, code) + code)
            os.replace(draft, folder() / name)
    finally:
        with ignoring_system_errors():
            draft.unlink()

"""From a Python function in the vector language to the address of its machine code."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tracer import torch_private
from tracer.backends.native import loader, store
from tracer.backends.native.language import Expr, Function
from tracer.backends.native.processor import Processor

_lock = threading.RLock()
# A child must not inherit LLVM in the middle of a compilation.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Unsupported(Exception):
    """No kernel of ours takes these operands, or none can be built here. Torch's calls run instead."""


def address_of(
    processor: Processor,
    write: Callable[[], None],
    title: str,
    variant: str,
    parameters: Sequence[Expr],
    returns: str = "void",
) -> int:
    """Load a function from the cache, or else compile what `write` writes. `variant` tells it from its namesakes."""
    identity = repr((store.sources_digest(), processor.name, sorted(processor.features), variant))
    name = f"{title}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    code = store.read(name)
    if code is None:
        with _lock, _announcing(title):
            function = Function(processor)
            write()
            code = _compile(processor, title, function.text(name, parameters, returns))
        store.write(name, code)
    image, entry = loader.link(code, _external_function)
    with store.ignoring_system_errors():  # Some systems forbid running code that was made at run time.
        return loader.make_executable(image) + entry
    raise Unsupported


def _external_function(name: str) -> int:
    """A function of CPython or of torch, or of a library that they use, such as torch's OpenMP."""
    library = ctypes.pythonapi if name.startswith("Py") else ctypes.CDLL(torch_private.CPU_LIBRARY)
    address = ctypes.cast(getattr(library, name, None), ctypes.c_void_p).value  # type: ignore[arg-type]
    if not address:
        raise Unsupported
    return address


@functools.cache
def _target_machine(processor: Processor) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Without the last feature, LLVM splits 512-bit vectors in two.
    features = ",".join([*(f"+{name}" for name in sorted(processor.features)), "-prefer-256-bit"])
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(processor.name, features, opt=2, reloc="pic", codemodel="small")


def _compile(processor: Processor, title: str, text: str) -> bytes:
    try:
        import llvmlite.binding as llvm

        module = llvm.parse_assembly(text)
    except (ImportError, OSError, RuntimeError) as error:
        # A signal handler may raise a subclass of these, or anything else, and that is the caller's to handle.
        if type(error) not in (ImportError, OSError) and "LLVM IR parsing error" not in str(error):
            raise
        message = f"tracer: this llvmlite cannot build the kernel {title}, so torch's runs instead: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        raise Unsupported from error
    machine = _target_machine(processor)
    module.verify()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


@contextlib.contextmanager
def _announcing(title: str) -> Iterator[None]:
    """Say on a terminal what the wait is for, and clear the line afterwards."""
    terminal: Any = sys.stderr
    if terminal is None or terminal.closed or not terminal.isatty():
        yield
        return
    print(f"\rtracer: compiling the kernel {title}, once for this machine\x1b[K", end="", file=terminal, flush=True)
    try:
        yield
    finally:
        print("\r\x1b[K", end="", file=terminal, flush=True)

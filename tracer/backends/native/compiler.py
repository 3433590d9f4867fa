"""From a Python function in the vector language to the address of its machine code."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tracer.backends.native import store
from tracer.backends.native.language import Expr, Function
from tracer.backends.native.processor import Processor

SYMBOL_PREFIX = "tracer."  # LLVM has one table of symbols, which Numba may use too.
_lock = threading.RLock()
# A child must not inherit LLVM in the middle of a compilation.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Unsupported(Exception):
    """No kernel of ours takes these operands, or none can be built here. Torch's calls run instead."""


class _Compiler:
    """LLVM, set up for one processor. It owns the code that it has loaded."""

    def __init__(self, processor: Processor) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._llvm, self._processor = llvm, processor
        # Without the last feature, LLVM splits 512-bit vectors on Intel's processors.
        features = ",".join([*(f"+{name}" for name in sorted(processor.features)), "-prefer-256-bit"])
        if processor.features:  # A virtual machine may hide features that the processor's name implies.
            features += "".join(f",-{name}" for name, has in llvm.get_host_cpu_features().items() if not has)
        target = llvm.Target.from_triple(llvm.get_process_triple())
        self._machine = target.create_target_machine(processor.name, features, opt=2, jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        self._identity = repr((store.sources_digest(), llvm.llvm_version_info, processor.name, features))
        self._may_execute = False
        with store.ignoring_system_errors():
            llvm.check_jit_execution()
            self._may_execute = True

    def address(
        self, title: str, variant: str, parameters: Sequence[Expr], write: Callable[[], None], returns: str
    ) -> int:
        if not self._may_execute:
            raise Unsupported
        name = f"{title}_{hashlib.sha256((self._identity + variant).encode()).hexdigest()[:32]}"
        if known := self._engine.get_function_address(name):
            return known
        code = store.read(name)
        if code is None:
            with _announcing(title):
                function = Function(self._processor)
                write()
                code = self._compile(title, function.text(name, parameters, returns))
            store.write(name, code)
        self._engine.add_object_file(self._llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        return self._engine.get_function_address(name)

    def _compile(self, title: str, text: str) -> bytes:
        try:
            module = self._llvm.parse_assembly(text)
            module.verify()
        except RuntimeError as error:
            if not str(error).startswith("LLVM IR parsing error"):
                raise
            message = f"tracer: this llvmlite cannot build the kernel {title}, so torch's runs instead: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            raise Unsupported from error
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        options = self._llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = self._llvm.create_pass_builder(self._machine, options)
        builder.getModulePassManager().run(module, builder)
        return self._machine.emit_object(module)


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


_compiler_for = functools.cache(_Compiler)


def address_of(
    processor: Processor,
    title: str,
    variant: str,
    parameters: Sequence[Expr],
    write: Callable[[], None],
    returns: str = "void",
) -> int:
    """Load a function from the cache, or else compile what `write` writes. `variant` tells it from its namesakes."""
    with _lock:
        return _compiler_for(processor).address(title, variant, parameters, write, returns)


def link(functions: dict[str, int]) -> None:
    """Let code call the functions at these addresses, by their names after SYMBOL_PREFIX."""
    import llvmlite.binding as llvm

    for name, address in functions.items():
        llvm.add_symbol(SYMBOL_PREFIX + name, address)

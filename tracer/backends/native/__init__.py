"""Turns Python functions into machine code with LLVM, and runs it on torch's threads."""

"""Fused CPU kernels. Each reads its operands where they lie, and runs torch's calls on any that it cannot take."""

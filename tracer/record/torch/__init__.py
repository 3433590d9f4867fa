"""Torch's side of a recording: tensors, operators, settings and opaque calls."""

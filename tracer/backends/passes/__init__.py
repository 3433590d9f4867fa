"""Functions from trace to trace. `backends.default` lists them in order."""

"""Ways to read a trace. Only `viewable` is imported with tracer; the rest waits until someone looks."""

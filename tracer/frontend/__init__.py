"""The wrapper that users call: its cache, guards, counts and explanations."""

"""Taking traces out of the process: as Python files, and as `torch.export` programs."""

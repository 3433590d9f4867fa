"""The objects from before a call: what it read in them, what it wrote, and the objects that it made."""

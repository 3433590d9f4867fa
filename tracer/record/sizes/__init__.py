"""Run-time numbers and sizes."""

"""Flags and errors, signals, files and tables. Knows nothing of training."""

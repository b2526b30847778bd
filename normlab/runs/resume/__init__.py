"""Stopping and resuming: the parts of a loop, its checkpoints, and the proof of a resume."""

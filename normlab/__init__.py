"""Two experiments on training under norm constraints."""

from normlab.runs.logs import read_logs

__all__ = ["read_logs"]

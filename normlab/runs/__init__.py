"""Logs, records, checkpoints, the queue and the worker. Knows no experiment."""

__all__: list[str] = []  # private; see normlab/__init__.py

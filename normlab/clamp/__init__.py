"""The norm-clamp experiment: task, model, engines and knee statistics."""

__all__: list[str] = []  # private; see normlab/__init__.py

"""The nGPT experiment: corpus, model, engines and verdicts."""

__all__: list[str] = []  # private; see normlab/__init__.py

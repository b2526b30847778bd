"""The nGPT experiment: corpus, model, engines and verdicts."""

"""The nGPT experiment: its flags, model, data and measurements."""

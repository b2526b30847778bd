"""The norm-clamp experiment: its flags, task, models and measurements."""

"""Timings and the stress test. Run them as modules, while nothing else runs."""

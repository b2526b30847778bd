"""A run's settings, lock, log, record and checkpoint. Knows no experiment."""

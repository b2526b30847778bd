"""Logs, records, checkpoints, the queue and the worker. Knows no experiment."""

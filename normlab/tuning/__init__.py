"""Tuning: ranges and choices, the search, the verdict over searches, and their report."""

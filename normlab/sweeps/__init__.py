"""The queue, and the worker that trains it here or on a Slurm cluster."""

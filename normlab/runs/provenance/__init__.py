"""What made a run: its code, its inputs, and the versions of both in a log folder."""

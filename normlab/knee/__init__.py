"""The instrument: from clamp runs to knees, with their tables and figure. Free of torch."""

"""From clamp runs to knees, tables and figures. Free of torch."""

"""From nGPT runs to verdicts, tables and figures. Free of torch."""

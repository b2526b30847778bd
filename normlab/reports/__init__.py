"""From folders of logs to a row per run, and on to figures. Free of torch."""

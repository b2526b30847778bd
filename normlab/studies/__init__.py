"""The runner of studies, and a file for each question that we published. Free of torch."""

"""The questions that we asked of nGPT."""

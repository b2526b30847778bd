"""The questions that we asked of the clamp."""

"""The norm-clamp experiment: task, model, engines and knee statistics."""

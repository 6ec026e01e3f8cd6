"""One-process tools that describe and convert checkpoints."""

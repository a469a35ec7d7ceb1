"""The run directory: its files, checkpoints, resuming, metrics and trackers."""

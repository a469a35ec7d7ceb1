"""The server of `rollforge serve model`, and of a run's live policy."""

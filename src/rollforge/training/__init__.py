"""The training loop for language models, and its data sources and workers."""

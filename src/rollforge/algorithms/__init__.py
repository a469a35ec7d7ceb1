"""The objectives for language models."""

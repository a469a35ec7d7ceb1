"""Readers of tasks, conversations and logged episodes for language models."""

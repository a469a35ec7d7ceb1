"""Conversion between messages and token ids through a model's chat template."""

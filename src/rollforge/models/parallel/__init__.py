"""Tensor, context and expert parallelism, applied to a transformers model with hooks."""

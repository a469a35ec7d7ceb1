"""Evaluating, rescoring and comparing language models."""

"""Inspection and fingerprinting of user-supplied Python code."""

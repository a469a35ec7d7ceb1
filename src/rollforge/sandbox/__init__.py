"""Runs model-written code and graders in isolated processes."""

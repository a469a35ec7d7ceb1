"""Optimizer steps, gradient reduction and checkpoints of the learner's state."""

"""Evaluating a control policy in a simulator, or off-policy from a data set."""

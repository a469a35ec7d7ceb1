"""Rollouts: run a policy in an environment and collect the episodes."""

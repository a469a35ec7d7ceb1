"""Offline reinforcement learning of control policies from logged episodes."""

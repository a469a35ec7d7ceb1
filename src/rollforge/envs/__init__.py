"""Environments: task sources, tools and reward functions, in this process or behind HTTP."""

"""Placement of learners, samplers and environments on workers. Only the `ray_*` modules import Ray."""

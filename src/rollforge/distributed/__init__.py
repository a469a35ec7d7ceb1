"""Devices, process groups and reductions across learners."""

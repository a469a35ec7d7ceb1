"""Translates the recipes of other trainers."""

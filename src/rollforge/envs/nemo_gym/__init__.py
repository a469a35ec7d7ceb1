"""Loads NeMo Gym resources servers by name, without Ray or a head server."""

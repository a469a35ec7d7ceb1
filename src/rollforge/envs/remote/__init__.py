"""HTTP clients for environments on Rollforge and NeMo Gym servers."""

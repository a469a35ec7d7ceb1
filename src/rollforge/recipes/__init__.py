"""The built-in recipes, and the loader that builds settings from a recipe, flags and keyword arguments."""

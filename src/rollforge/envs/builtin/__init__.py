"""The built-in environments, one per module. Each is an ordinary class with the same hooks as a user's environment."""

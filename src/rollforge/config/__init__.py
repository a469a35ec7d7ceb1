"""The settings of every command, and their validation."""

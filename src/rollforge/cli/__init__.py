"""The command-line interface. Its modules import heavy libraries only when a command runs."""

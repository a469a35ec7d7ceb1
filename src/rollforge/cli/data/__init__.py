"""The subcommands of `rollforge data`."""

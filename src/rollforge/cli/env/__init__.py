"""The subcommands of `rollforge env`."""

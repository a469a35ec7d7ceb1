"""The subcommands of `rollforge serve`."""

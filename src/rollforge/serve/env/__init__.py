"""The server of `rollforge serve env`."""

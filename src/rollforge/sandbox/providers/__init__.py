"""The backends that isolate a `Sandbox`."""

"""General utilities that are independent of training: asyncio, files, text, secrets and the terminal."""

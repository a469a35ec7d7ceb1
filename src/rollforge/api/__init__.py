"""The public Python API. It is the only layer that dispatches between language models and control policies."""

"""Token generation: the built-in engine, and vLLM as an alternative."""

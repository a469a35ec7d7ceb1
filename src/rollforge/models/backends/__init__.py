"""Device-specific kernels for language models."""

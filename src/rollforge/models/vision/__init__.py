"""Feeds images to the text decoder of a vision-language model, on packed batches and in the engine."""

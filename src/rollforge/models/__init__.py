"""Language models: loading, LoRA, sharding, sequence packing and log-probs."""

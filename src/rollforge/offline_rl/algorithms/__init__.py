"""The objectives for control policies: BC, MARWIL, IQL and CQL."""

"""Networks, scalers and the saved control policy."""

"""Online fine-tuning: training that continues on new transitions from a Gymnasium environment."""

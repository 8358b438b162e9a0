"""A run's folder: its checkpoints and records, and who may write them."""

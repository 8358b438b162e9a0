"""Writing a trained model in the hub's format."""

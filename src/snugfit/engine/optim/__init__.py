"""The optimizer, and its state on the device and the host."""

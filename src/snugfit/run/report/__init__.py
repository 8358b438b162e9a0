"""A run as one HTML page, which needs no script and no other file."""

"""From options to a checked job: its models, limits, data and rewards. No weight is read."""

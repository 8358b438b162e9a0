"""Chat templates and tokenising, for data, rewards and critics alike."""

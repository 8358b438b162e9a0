"""From another trainer's command line to a config that learns the same. Nothing is run."""

"""Options: their schema, and loading them from flags, YAML and Python. Nothing here is slow."""

from snugfit.config.schema import *  # noqa: F403

"""Where results that only save time are kept between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Safe to delete at any time when no run is using it."""
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SNUGFIT_CACHE") or shared / "snugfit")

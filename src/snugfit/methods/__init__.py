"""One file per algorithm, with losses and advantages as pure functions."""

"""Functions and models that score completions."""

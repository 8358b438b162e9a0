"""One reader for each kind of file. Each gives rows with their numbers."""

"""Starting a job's processes, and ending them all when one fails."""

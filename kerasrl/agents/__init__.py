"""`Agent`, its two families, and one file for each algorithm."""

"""`search`: candidates race in worker processes, and the best is kept."""

"""What agents remember: segments of experience, and replay. Needs NumPy only."""

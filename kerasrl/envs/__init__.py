"""Any environment in, clean transitions out. Needs NumPy and Gymnasium only."""

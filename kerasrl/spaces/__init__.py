"""Observations, actions and masks: their layout, and their checks. Needs NumPy and Gymnasium only."""

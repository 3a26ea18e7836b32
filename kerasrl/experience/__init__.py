"""Steps, and the replays that hold them. It needs NumPy only, and some of it also runs on tensors."""

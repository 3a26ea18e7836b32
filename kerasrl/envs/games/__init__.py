"""Environments with several players, in either of the APIs of PettingZoo, which is never imported."""

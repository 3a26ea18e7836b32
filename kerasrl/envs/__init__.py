"""Any environment in, clean transitions out. Needs NumPy and Gymnasium only."""

from kerasrl.envs.ray import RayVectorEnv

__all__ = ["RayVectorEnv"]

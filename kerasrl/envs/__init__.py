"""Any environment in, clean transitions out. Needs NumPy and Gymnasium only."""

from kerasrl.envs.games.versus import Versus
from kerasrl.envs.ray import RayVectorEnv
from kerasrl.envs.tensor_env import TensorEnv

__all__ = ["RayVectorEnv", "TensorEnv", "Versus"]

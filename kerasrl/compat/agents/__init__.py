"""keras-rl's `rl.agents`."""

from kerasrl.compat._lacking import lacking
from kerasrl.compat.agents import cem, dqn, sarsa
from kerasrl.compat.agents.ddpg import DDPGAgent
from kerasrl.compat.agents.dqn import DQNAgent

__all__ = ["DDPGAgent", "DQNAgent"]

__getattr__ = lacking(__name__, **cem.ADVICE, **dqn.ADVICE, **sarsa.ADVICE)

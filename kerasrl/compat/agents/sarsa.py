"""keras-rl's `rl.agents.sarsa`, which does not exist here."""

from kerasrl.compat._lacking import lacking

ADVICE = dict.fromkeys(("SARSAAgent", "SarsaAgent"), "Use DQNAgent, which takes the same model, or kerasrl.PPO.")

__getattr__ = lacking(__name__, **ADVICE)

"""keras-rl's `rl.agents.cem`, which does not exist here."""

from kerasrl.compat._lacking import lacking

ADVICE = {"CEMAgent": "Use kerasrl.PPO, whose `actor` may end in a softmax."}

__getattr__ = lacking(__name__, **ADVICE)

"""keras-rl's `rl.processors`, none of which exist here."""

from kerasrl.compat._lacking import lacking

__getattr__ = lacking(
    __name__,
    MultiInputProcessor="kerasrl.DQN and kerasrl.DDPG take Dict and Tuple observations as they are.",
    WhiteningNormalizerProcessor="Use kerasrl.DQN or kerasrl.DDPG with `normalize_observations=True`.",
)

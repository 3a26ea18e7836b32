"""Warnings about data that will not learn, and the likely cause of a loss that is not finite."""

import keras
import numpy as np

from kerasrl.envs.interface import Frame

_LARGE_REWARD = 1e4
_LARGE_OBSERVATION = 2e3


def large_values(agent: keras.Model, frame: Frame, reward: np.ndarray) -> dict[str, str]:
    """For each normaliser that is off but needed, the evidence."""
    found = {}
    if not agent.normalize_rewards and (size := np.abs(reward).max()) > _LARGE_REWARD:
        found["normalize_rewards"] = f"rewards reach {size:.3g}"
    if not agent.normalize_observations:
        for leaf, coding, array in zip(agent._interface.leaves, agent._coder.codings, frame):
            numeric = leaf.is_box and leaf.dtype.itemsize > 1 and coding == "coded"
            if numeric and (size := np.abs(array).max()) > _LARGE_OBSERVATION:
                found["normalize_observations"] = f"values in {leaf.label} reach {size:.3g}"
    return found


def warn_of_large_values(agent: keras.Model, frame: Frame, reward: np.ndarray) -> None:
    runtime = agent._runtime
    if not runtime.large_values and (found := large_values(agent, frame, reward)):
        runtime.large_values = found
        runtime.warn_once(f"Networks learn badly from large numbers, and {_evidence(found)}")


def explain_divergence(agent: keras.Model) -> str:
    if found := agent._runtime.large_values:
        cause = f"The likely cause is that {_evidence(found)}"
    else:
        cause = (
            "Observations and rewards were finite, so the likely cause is a learning rate that is too high, or "
            "a log, root or division in your own network or loss. Lower the rate, or set `global_clipnorm`."
        )
    return f"The loss stopped being finite at step {agent.steps:,}. {cause} Checkpoints were left as they were."


def _evidence(found: dict[str, str]) -> str:
    return f"{' and '.join(found.values())}. Pass {' and '.join(f'`{name}=True`' for name in found)} to the agent."

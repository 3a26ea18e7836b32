"""A `Categorical` whose factors differ much in size does not pad them all to the largest."""

import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from kerasrl.ops import Categorical
from tests.toys import Random, fit, small

SIZES = [2, 300, 3, 1, *[2] * 20, 40, 4]


@pytest.mark.parametrize("batch", [(3,), (2, 3)])
def test_it_equals_its_factors_one_by_one(batch):
    rng, ends = np.random.default_rng(0), np.cumsum(SIZES)
    logits, noise = rng.standard_normal((2, *batch, sum(SIZES)), np.float32)
    mask = rng.random(logits.shape) < 0.7
    mask[..., ends - 1] = True
    factors = [np.split(array, ends[:-1], axis=-1) for array in (np.where(mask, logits, -1e9), noise)]
    probabilities = [np.exp(part) / np.exp(part).sum(axis=-1, keepdims=True) for part in factors[0]]
    action = np.stack([(part + draws).argmax(axis=-1) for part, draws in zip(*factors)], axis=-1).astype(np.int32)
    chosen = [np.take_along_axis(part, action[..., [i]], -1)[..., 0] for i, part in enumerate(probabilities)]

    policy, tensor = Categorical(keras.ops.array(logits), keras.ops.array(mask), SIZES), keras.ops.array
    assert sum(np.prod(table.shape[len(batch) :]) for table in policy._log_probs()) < 2 * sum(SIZES)
    for found, expected in [
        (policy.mode(), np.stack([part.argmax(axis=-1) for part in probabilities], axis=-1)),
        (policy.sample(tensor(noise)), action),
        (policy.log_prob(tensor(action)), np.log(chosen).sum(axis=0)),
        (policy.entropy(), -sum((part * np.log(part + 1e-30)).sum(axis=-1) for part in probabilities)),
        (policy.probabilities(), np.concatenate(probabilities, axis=-1)),
    ]:
        np.testing.assert_allclose(keras.ops.convert_to_numpy(found), expected, rtol=1e-4)


def test_an_agent_trains_on_it_and_acts_on_the_fast_path():
    agent = small(kerasrl.PPO)
    assert np.isfinite(fit(agent, lambda: Random(action_space=spaces.MultiDiscrete(SIZES)), 16, epochs=1)["loss"]).all()
    acting = [function for function in agent._compiler.functions.values() if hasattr(function, "program")]
    assert all(function.program is not None for function in acting)

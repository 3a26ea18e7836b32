"""Every agent on every kind of space that it supports: fit with callbacks, save, load, export and act."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import kerasrl
from tests.toys import AGENTS, CONTINUOUS, ON_POLICY, Random, assert_same_weights, fit, small

NESTED = spaces.Dict(
    camera=spaces.Box(0, 255, (8, 8, 3), np.uint8),
    inner=spaces.Dict(flags=spaces.MultiBinary(3), level=spaces.Box(-5, 5, (), np.float64)),
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3], [4, 2]])]),
)
OBSERVATIONS = {
    "nested": NESTED,
    "table": spaces.Box(-1e3, 1e3, (2, 3), np.float64),
    "discrete": spaces.Discrete(3, start=-1),
    "tuple": spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.Box(0, 9, (2,), np.int64)]),
    "stack": spaces.Box(0, 255, (2, 36, 40), np.uint8),
}
CHOICES = [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[5, 0]), spaces.MultiBinary(3)]
BOXES = [
    spaces.Box(np.float32([-1, 0]), np.float32([1, 1000])),
    spaces.Box(0.1, 0.7, (2, 2), np.float64),
    spaces.Box(-3, 3, (), np.int64),
]
UNBOUNDED = spaces.Box(np.float32([-np.inf, 0, -1]), np.float32([np.inf, np.finfo("f").max, 1]))


def cases():
    """Pairs each agent's action spaces with the observation spaces, so that it meets all of both."""
    for cls in AGENTS:
        actions = BOXES if cls in CONTINUOUS else [*CHOICES, BOXES[0], UNBOUNDED] if cls in ON_POLICY else CHOICES
        for index, name in enumerate(OBSERVATIONS):
            action = actions[index % len(actions)]
            yield pytest.param(cls, OBSERVATIONS[name], action, id=f"{cls.__name__}-{name}-{type(action).__name__}")


def stack(observations):
    return keras.tree.map_structure(lambda *values: np.array(values), *observations)


def serve(signature, observations, **extra):
    named = {"_".join(map(str, ("observation", *p))): v for p, v in keras.tree.flatten_with_path(stack(observations))}
    specs = signature.structured_input_signature[1]
    return signature(**{name: tf.constant(value, specs[name].dtype) for name, value in (named | extra).items()})


@pytest.mark.parametrize(("cls", "observation_space", "action_space"), list(cases()))
@pytest.mark.slow
def test_from_fit_to_export(cls, observation_space, action_space, tmp_path):
    def make():
        return Random(observation_space, action_space)

    heavy = {"noise": kerasrl.OrnsteinUhlenbeckNoise(5.0)} if issubclass(cls, kerasrl.DDPG) else {}
    agent = small(cls, normalize_observations=True, normalize_rewards=True, **heavy)
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras"),
        keras.callbacks.EarlyStopping("val_episode_return", patience=5),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    logs = fit(agent, make, num_envs=2, validation_env=make, validation_episodes=1, callbacks=callbacks)
    with open(tmp_path / "log.csv") as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == logs["loss"]
    assert np.isfinite(logs["loss"]).all()

    loaded = keras.saving.load_model(tmp_path / "last.keras")
    assert_same_weights(agent, loaded)
    assert (loaded.steps, loaded.action_space) == (64, action_space)
    observations = [make().reset(seed=seed)[0] for seed in range(7)]
    actions = np.array([agent.act(observation) for observation in observations])
    assert all(action_space.contains(agent.act(o, deterministic=False)) for o in observations)
    np.testing.assert_allclose(loaded.predict(stack(observations)), actions, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(agent(stack(observations)), actions, rtol=1e-4, atol=1e-5)
    assert loaded.value(observations[0]) == agent.value(observations[0])

    loaded.export(tmp_path / "policy")
    policy = tf.saved_model.load(tmp_path / "policy")
    for rows in (1, 7):
        served = serve(policy.signatures["serving_default"], observations[:rows])["action"].numpy()
        assert served.dtype == action_space.dtype
        np.testing.assert_allclose(served, actions[:rows], rtol=1e-4, atol=1e-5)
    drawn = serve(policy.signatures["sample"], observations)["action"].numpy()
    assert all(action_space.contains(np.asarray(action)) for action in drawn)


@pytest.mark.parametrize(
    ("classes", "action_space", "message"),
    [
        ([kerasrl.DQN], BOXES[0], "Use SAC, TD3 or PPO"),
        ([kerasrl.DQN], spaces.MultiBinary(20), "1,048,576. Use PPO or A2C"),
        *((CONTINUOUS, space, "Use DQN or PPO") for space in CHOICES),
        (CONTINUOUS, UNBOUNDED, r"dimensions \[0, 1\].*use PPO or A2C"),
        ([kerasrl.DQN, *CONTINUOUS], spaces.Tuple([CHOICES[0], BOXES[0]]), "Use PPO"),
    ],
)
def test_other_action_spaces_name_an_agent_that_fits(classes, action_space, message):
    for cls in classes:
        with pytest.raises(ValueError, match=message):
            fit(small(cls), Random(action_space=action_space))


def test_other_observation_spaces_name_the_supported_ones():
    with pytest.raises(TypeError, match="Box, Discrete"):
        fit(small(kerasrl.PPO), Random(spaces.Text(5)))

"""Released files of agents with users' networks, images, masks, nested observations, recurrence and subclasses.

Never rewrite one. To add the files of a release, put that release's package first on the path, and run
`python -m tests.saving.test_released_features tests/saving/released/v1/features`.
"""

import json
import sys
import warnings
from pathlib import Path

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers, ops

import kerasrl
from tests.toys import VECTOR, Random, fit, small

FOLDER = Path(__file__).parent / "released" / "v1" / "features"
IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
NESTED = spaces.Dict(
    {"image": IMAGE, "pair": spaces.Tuple([spaces.Discrete(3, start=-1), VECTOR]), "flags": spaces.MultiBinary(2)}
)
BOX, CHOICE = spaces.Box(np.float32([-1, 0]), np.float32([1, 10])), spaces.Discrete(3)
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}


class Masked(gymnasium.Wrapper):
    def action_masks(self):
        return np.array([True, False, True])


@keras.saving.register_keras_serializable("released")
class Expectile(kerasrl.OffPolicyAgent):
    """Its attributes have names that a user may well have chosen."""

    def __init__(self, *, expectile=0.9, **kwargs):
        super().__init__(**kwargs)
        self.expectile, self.actions = expectile, 3

    def build_networks(self):
        self.q_network, self.value_network = self.make_network(self.actions), self.make_network(1)
        self.target = self.add_target(self.q_network)
        self.bias = self.add_weight(shape=(), initializer="zeros")

    def policy(self, observation, action_mask=None):
        return kerasrl.ops.EpsilonGreedy(self.q_network(observation), 1 - self.steps * 1e-3, action_mask)

    def state_value(self, observation, action_mask=None):
        return self.value_network(observation)[:, 0] + self.bias

    def train_step(self, data):
        def loss():
            value = self.state_value(data["observation"])
            error = kerasrl.ops.select(self.target(data["observation"]), data["action"]) - value
            q = kerasrl.ops.select(self.q_network(data["observation"]), data["action"])
            return ops.mean(ops.where(error > 0, self.expectile, 1 - self.expectile) * error**2 + (q - 1) ** 2)

        result = self.minimize(self.optimizer, self.trainable_variables, loss)
        self.update_targets()
        return {"loss": result}


def stack(shape, *rest):
    return keras.Sequential([keras.Input(shape), *rest])


def critic():
    action, observation = keras.Input((2,), name="action"), keras.Input((3,), name="observation")
    hidden = layers.BatchNormalization()(layers.Dense(4)(layers.Concatenate()([observation, action])))
    return keras.Model([action, observation], layers.Dense(1)(layers.Dropout(0.1)(hidden)))


def shared_trunk():
    trunk = stack((3,), layers.Dense(4, "tanh"))
    return {"actor": stack((3,), trunk, layers.Dense(3, "softmax")), "critic": stack((3,), trunk, layers.Dense(1))}


def pixels(*first):
    return stack(IMAGE.shape, *first, layers.Conv2D(2, 3, 3), layers.Flatten(), layers.Dense(3))


def replay():
    return {"replay": kerasrl.ReplayBuffer(24)}


def pooled():
    inputs = {"image": keras.Input(IMAGE.shape, name="image"), "flags": keras.Input((2,), name="flags")}
    joined = layers.Concatenate()([layers.GlobalAveragePooling2D()(inputs["image"]), inputs["flags"]])
    return keras.Model(inputs, layers.Dense(4)(joined))


# For each case: the agent, a function that gives its arguments, its spaces, and whether it has masks.
CASES = {
    "actor_and_critic": (
        kerasrl.TD3,
        lambda: {"actor": stack((3,), layers.Dense(2, "sigmoid")), "critic": critic(), **replay()},
        (VECTOR, BOX),
        False,
    ),
    "shared_trunk": (kerasrl.PPO, shared_trunk, (VECTOR, CHOICE), True),
    "rescaled_image": (
        kerasrl.DQN,
        lambda: {"network": pixels(layers.Rescaling(1 / 255)), **replay()},
        (IMAGE, CHOICE),
        True,
    ),
    "default_image": (
        kerasrl.A2C,
        lambda: {"hidden_units": (2,)},
        (spaces.Box(0, 255, (5, 5), np.uint8), spaces.MultiDiscrete([2, 3])),
        False,
    ),
    "nested": (kerasrl.SAC, lambda: {"encoder": pooled(), **NORMALIZED, **replay()}, (NESTED, BOX), False),
    "recurrent": (kerasrl.IMPALA, lambda: {"recurrent_units": 2, **NORMALIZED}, (NESTED["pair"], CHOICE), True),
    "subclass": (Expectile, lambda: {"expectile": 0.7, **NORMALIZED, **replay()}, (VECTOR, CHOICE), False),
    # Format 1 squashed this tanh again, took this softmax for logits, and scaled these pixels twice.
    "misread_tanh": (
        kerasrl.DDPG,
        lambda: (
            {"actor": stack((3,), layers.Dense(4, "tanh"), layers.Dense(2, "tanh", use_bias=False)), **replay()}
            | {"hidden_units": (4,)}
        ),
        (VECTOR, BOX),
        False,
    ),
    "misread_softmax": (
        kerasrl.A2C,
        lambda: {"actor": stack((3,), layers.Dense(3, "softmax", use_bias=False)), "hidden_units": (4,)},
        (VECTOR, CHOICE),
        False,
    ),
    "misread_pixels": (
        kerasrl.DQN,
        lambda: {"network": pixels(layers.Resizing(6, 6), layers.Rescaling(1 / 255)), **replay()},
        (IMAGE, CHOICE),
        False,
    ),
}


def make(name):
    cls, options, _, _ = CASES[name]
    return small(cls, **options())


def environment(name):
    _, _, both, masked = CASES[name]
    return Masked(Random(*both)) if masked else Random(*both)


def describe(agent, name):
    env = environment(name)
    probes = [env.reset(seed=seed)[0] for seed in range(4)]
    mask = {"action_mask": env.action_masks()} if CASES[name][3] else {}
    figures = {
        "counters": [agent.steps, agent.updates],
        "values": [agent.value(probe, **mask) for probe in probes],
        "actions": np.ravel([agent.act(probe, **mask) for probe in probes]).tolist(),
        "weights": [float(np.abs(weight).sum()) for weight in agent.get_weights()],
        "optimizers": sum(float(np.abs(variable.numpy()).sum()) for variable in agent.optimizer.variables),
    }
    if not isinstance(agent.action_space, spaces.Box):
        figures["probabilities"] = agent.action_probabilities(probes[0], **mask).tolist()
    if isinstance(agent, kerasrl.OffPolicyAgent):
        figures["replay"] = [float(np.sum(array)) for array in keras.tree.flatten(agent.replay.sample(32))]
    return figures


@pytest.mark.parametrize("how", ["load_model", "load_weights"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_released_file_acts_as_it_did_and_trains_on(name, how):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if how == "load_model":
            agent = keras.saving.load_model(FOLDER / f"{name}.keras")
        else:
            agent = make(name)
            agent.load_weights(FOLDER / f"{name}.keras")
    expected = json.loads((FOLDER / "expected.json").read_text())[name]
    assert describe(agent, name) == {key: pytest.approx(value, 1e-4, 1e-5) for key, value in expected.items()}
    if how == "load_model":
        assert np.isfinite(fit(agent, lambda: environment(name), 16, epochs=1, num_envs=2)["loss"]).all()
        assert agent.updates > expected["counters"][1]


if __name__ == "__main__":
    folder, figures = Path(sys.argv[1]), {}
    folder.mkdir()
    for name in CASES:
        keras.utils.set_random_seed(0)
        agent = make(name)
        fit(agent, lambda name=name: environment(name), 48, num_envs=2)
        agent.save(folder / f"{name}.keras")
        figures[name] = describe(agent, name)
    (folder / "expected.json").write_text(json.dumps(figures) + "\n")

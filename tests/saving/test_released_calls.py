"""Released files of agents that leave their settings to the defaults, which may since have changed.

Never rewrite one. To add the files of a release, put that release's package first on the path, and run
`python -P -m tests.saving.test_released_calls tests/saving/released/v2/calls`.
"""

import json
import sys
from pathlib import Path

import gymnasium
import h5py
import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from tests.games import Guess, InTurn
from tests.toys import VECTOR, Random, fit

FOLDER = Path(__file__).parent / "released" / "v2" / "calls"
BOX, CHOICE = spaces.Box(-1, 1, (1,), np.float32), spaces.Discrete(2)
GRID = spaces.Dict(grid=spaces.Box(0, 3, (5, 5, 1), np.uint8), price=spaces.Box(0, 2000, (2,)))
TINY = {"hidden_units": (4,)}
SHORT = {**TINY, "warmup_steps": 16, "batch_size": 8, "rollout_steps": 8, "updates_per_step": 0.25}
ROLLOUT = {**TINY, "rollout_steps": 16}


class Bits(gymnasium.Env):
    observation_space = spaces.Dict(achieved_goal=spaces.MultiBinary(3), desired_goal=spaces.MultiBinary(3))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, 3), dtype=np.int8)
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        done = bool(self.compute_terminated(self.bits, self.goal, {}))
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}, done - 1.0, done, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1)


class Parts(Random):
    def __init__(self):
        super().__init__(action_space=spaces.Dict(kind=spaces.Discrete(3), size=BOX))

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), float(action["kind"] * action["size"][0]), self.t == 5, False, {}


def self_play():
    return kerasrl.envs.Versus(lambda: InTurn("abab"), kerasrl.SelfPlay(pool_size=2, period=16))


def continuous():
    return Random(VECTOR, BOX)


def team(**_):
    return kerasrl.Team({"left": kerasrl.DQN(**SHORT), "right": kerasrl.A2C(**ROLLOUT)})


def pooled():
    grid, price = keras.Input((5, 5, 1), name="grid"), keras.Input((2,), name="price")
    joined = keras.layers.Concatenate()([keras.layers.GlobalAveragePooling2D()(grid), price])
    return keras.Model({"grid": grid, "price": price}, keras.layers.Dense(4)(joined))


@keras.saving.register_keras_serializable("released")
class Patient(kerasrl.A2C):
    """Its config has only its own arguments, and so none of the defaults."""

    def __init__(self, **kwargs):
        super().__init__(gamma=0.999, **ROLLOUT, **kwargs)


# For each case: the call that makes the agent, and its environment.
CASES = {
    "no_arguments": (kerasrl.PPO, Random),
    "default_dqn": (lambda **k: kerasrl.DQN(**SHORT, **k), Random),
    "default_sac": (lambda **k: kerasrl.SAC(**SHORT, **k), continuous),
    "default_td3": (lambda **k: kerasrl.TD3(**SHORT, **k), continuous),
    "subclass": (Patient, Random),
    "preset": (lambda **k: kerasrl.A2C.from_preset("fast", **ROLLOUT, **k), Random),
    "all_normalized": (
        lambda **k: kerasrl.A2C(encoder=pooled(), normalize_observations="all", rollout_steps=16, **k),
        lambda: Random(GRID),
    ),
    "team": (team, Guess),
    "self_play": (lambda **k: kerasrl.A2C(**ROLLOUT, **k), self_play),
    "hindsight": (lambda **k: kerasrl.DQN(replay=kerasrl.HindsightReplayBuffer(40), n_step=1, **SHORT, **k), Bits),
    "priorities": (lambda **k: kerasrl.DQN(replay=kerasrl.PrioritizedReplayBuffer(40), **SHORT, **k), Random),
    "recurrent_ppo": (lambda **k: kerasrl.PPO(recurrent_units=2, batch_size=16, **ROLLOUT, **k), Random),
    "recurrent_dqn": (lambda **k: kerasrl.DQN(recurrent_units=2, sequence_length=4, burn_in=1, **SHORT, **k), Random),
    "nested_actions": (lambda **k: kerasrl.A2C(**ROLLOUT, **k), Parts),
    "imitation": (lambda **k: kerasrl.A2C(**ROLLOUT, **k), Random),
}


def make(name, built=False):
    call, environment = CASES[name]
    if name == "team":
        model = call()
        if built:
            model.evaluate(Guess, 1, verbose=0)
        return model
    env = environment()
    return call(observation_space=env.observation_space, action_space=env.action_space) if built else call()


def members(model):
    return model.agents.values() if isinstance(model, kerasrl.Team) else [model]


def describe(model):
    figures = {"steps": model.steps}
    for number, agent in enumerate(members(model)):
        space = agent.observation_space
        rng = np.random.default_rng(0)
        probes = [spaces.unflatten(space, rng.uniform(0, 1.9, spaces.flatdim(space))) for _ in range(3)]
        own = {
            "counters": [agent.steps, agent.updates],
            "values": [agent.value(probe) for probe in probes],
            "actions": np.concatenate([np.ravel(a) for p in probes for a in keras.tree.flatten(agent.act(p))]).tolist(),
            "optimizers": sum(float(np.abs(variable.numpy()).sum()) for variable in agent.optimizer.variables),
        }
        if isinstance(agent, kerasrl.OffPolicyAgent):
            steps = agent.replay.get(np.arange(len(agent.replay)))
            keys = ("observation", "action", "reward", "next_observation")
            own["replay"] = [float(np.sum(array)) for key in keys for array in keras.tree.flatten(steps[key])]
        figures |= {f"{number} {key}": value for key, value in own.items()}
    return figures


def arrays_in(path):
    """All of a `.weights.h5` file's numbers: weights, optimizers, replays, past selves and demonstrations."""
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        found = {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}
    # A header is text, and the backends keep seeds in different types.
    return {name: array for name, array in found.items() if not name.endswith("/kerasrl") and "seeds" not in name}


HOW = {
    "load_agent": None,
    "load_model": None,
    "unbuilt": (False, ".weights.h5"),
    "built": (True, ".weights.h5"),
    "built, from .keras": (True, ".keras"),
}


@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_released_file_opens_whole(name, how, tmp_path):
    if HOW[how] is None:
        model = (kerasrl.load_agent if how == "load_agent" else keras.saving.load_model)(FOLDER / f"{name}.keras")
    else:
        model = make(name, HOW[how][0])
        model.load_weights(FOLDER / f"{name}{HOW[how][1]}")
    model.save_weights(tmp_path / "again.weights.h5")
    released, again = arrays_in(FOLDER / f"{name}.weights.h5"), arrays_in(tmp_path / "again.weights.h5")
    np.testing.assert_equal({key: again.get(key) for key in released}, released)
    expected = json.loads((FOLDER / "expected.json").read_text())[name]
    if how in ("load_agent", "built"):
        assert describe(model) == {key: pytest.approx(value, 1e-4, 1e-5) for key, value in expected.items()}
    if how == "built":
        assert np.isfinite(np.concatenate([*losses(train(model, name, 16))])).all()
        assert all(agent.updates > expected[f"{i} counters"][1] for i, agent in enumerate(members(model)))


def train(model, name, steps):
    steps = {"no_arguments": model.rollout_steps if name != "team" else 0, "team": 3 * steps}.get(name, steps)
    return fit(model, CASES[name][1], steps, epochs=1, num_envs=2)


def losses(history):
    return [values for key, values in history.items() if key in ("loss", "left_loss", "right_loss")]


if __name__ == "__main__":
    folder, figures = Path(sys.argv[1]), {}
    folder.mkdir()
    for name in CASES:
        keras.utils.set_random_seed(0)
        model = make(name, built=name == "imitation")
        if not model.compiled:
            model.compile()
        for agent in members(model):
            agent.jit_compile = False
        if name == "imitation":
            rows = np.random.default_rng(0).uniform(-1, 1, (24, 3)).astype("float32")
            demonstrations = {"observation": rows, "action": (rows[:, 0] > 0).astype(int)}
            model.imitate(demonstrations, 1, batch_size=8, rehearsal_updates=20, verbose=0)
        train(model, name, 64)
        model.save(folder / f"{name}.keras")
        model.save_weights(folder / f"{name}.weights.h5")
        figures[name] = describe(model)
    (folder / "expected.json").write_text(json.dumps(figures) + "\n")

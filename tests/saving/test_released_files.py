"""Files that released versions saved. Every later version must open them whole, so never rewrite one.

For a new format version, add its folder with `python -m tests.saving.test_released_files`.
"""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from kerasrl.saving.state import FORMAT_VERSION
from tests.toys import AGENTS, OFF_POLICY, fit, random_for, small

RELEASED = Path(__file__).parent / "released"
PROBES = np.float32([[0.5, -0.2, 0.1], [-0.9, 0.7, 0.3], [0.0, 0.4, -0.8]])


def make(cls):
    options = {"normalize_observations": True, "normalize_rewards": True, "hidden_units": (4,)}
    if cls in OFF_POLICY:
        options |= {"replay": kerasrl.ReplayBuffer(40), "n_step": 2}
    own = {
        kerasrl.DQN: {"replay": kerasrl.PrioritizedReplayBuffer(40), "dueling": True, "quantiles": 3},
        kerasrl.PPO: {"recurrent_units": 2, "clip_range": keras.optimizers.schedules.CosineDecay(0.2, 1000)},
        kerasrl.DDPG: {"noise": kerasrl.OrnsteinUhlenbeckNoise(0.3)},
    }
    return small(cls, **options | own.get(cls, {}))


def describe(agent):
    """Figures that depend on each part of a file."""

    def size(arrays):
        return sum(float(np.abs(keras.ops.convert_to_numpy(array)).sum()) for array in arrays)

    figures = {
        "counters": [agent.steps, agent.updates],
        "values": [agent.value(probe) for probe in PROBES],
        "exploring": [float(np.sum(agent.act(probe, deterministic=False))) for probe in np.tile(PROBES, (3, 1))],
        "weights": size(agent.get_weights()),
        "optimizers": size(agent.optimizer.variables),
    }
    if isinstance(agent, kerasrl.OffPolicyAgent):
        figures |= {f"replay {key}": size([array]) for key, array in agent.replay.sample(64).items()}
    return figures


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.parametrize("version", [int(folder.name[1:]) for folder in sorted(RELEASED.glob("v*"))])
@pytest.mark.slow
def test_a_released_file_opens_whole_and_trains_on(version, cls, suffix):
    folder = RELEASED / f"v{version}"
    if suffix == ".keras":
        agent = keras.saving.load_model(folder / f"{cls.__name__}.keras")
    else:
        agent = make(cls)
        agent.load_weights(folder / f"{cls.__name__}.weights.h5")
    expected, found = json.loads((folder / "expected.json").read_text())[cls.__name__], describe(agent)
    assert type(agent) is cls
    assert {key: found[key] for key in expected} == {k: pytest.approx(v, 1e-4, 1e-5) for k, v in expected.items()}
    if suffix == ".keras":
        assert np.isfinite(fit(agent, random_for(cls), 16, epochs=1, num_envs=2)["loss"]).all()
        assert agent.updates > expected["counters"][1]


# Trainable parameters for a vector of 3, and for a 36x36 colour image.
DEFAULT_SIZES = {
    kerasrl.PPO: [9029, 110757],
    kerasrl.A2C: [9029, 110757],
    kerasrl.IMPALA: [9029, 110757],
    kerasrl.DQN: [67330, 110242],
    kerasrl.DDPG: [134915, 308131],
    kerasrl.TD3: [202500, 506020],
    kerasrl.SAC: [203015, 507047],
}


@pytest.mark.parametrize("cls", AGENTS)
def test_default_networks_take_the_size_that_released_files_rely_on(cls):
    actions = spaces.Discrete(2) if cls is kerasrl.DQN else spaces.Box(-1, 1, (2,))
    observations = [spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (36, 36, 3), np.uint8)]
    agents = [cls(observation_space=space, action_space=actions) for space in observations]
    for agent, size in zip(agents, DEFAULT_SIZES[cls]):
        with agent._with_saved_settings({"format_version": 2}, training_state=False):
            assert sum(np.prod(v.shape) for v in agent.trainable_variables) == size


if __name__ == "__main__":
    folder, figures = RELEASED / f"v{FORMAT_VERSION}", {}
    folder.mkdir()
    for cls in AGENTS:
        agent = make(cls)
        fit(agent, random_for(cls), num_envs=2)
        agent.save(folder / f"{cls.__name__}.keras")
        agent.save_weights(folder / f"{cls.__name__}.weights.h5")
        figures[cls.__name__] = describe(agent)
    (folder / "expected.json").write_text(json.dumps(figures, indent=1) + "\n")

"""`observe` and `update`, and learning from logged steps."""

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras.optimizers import Adam

import kerasrl
from tests.envs.test_inputs import counted, stored
from tests.toys import AGENTS, Counter, Steady, fit, random_for, recording, small


def spaces_of(env):
    return {"observation_space": env.observation_space, "action_space": env.action_space}


def play(agent, envs, steps):
    """A user's loop over several environments in turn. Returns the logs of its updates."""
    observations, logs = [np.array(env.reset(seed=0)[0]) for env in envs], []
    for step in range(steps):
        stream = step % len(envs)
        action = agent.act(observations[stream], deterministic=False)
        following, reward, terminated, truncated, _ = envs[stream].step(action)
        agent.observe(observations[stream], action, reward, following, terminated, truncated, stream)
        observations[stream] = np.array(envs[stream].reset()[0] if terminated or truncated else following)
        logs.append(agent.update())
    return [entry for entry in logs if entry]


@pytest.mark.parametrize("cls", [cls for cls in AGENTS if cls is not kerasrl.IMPALA])
@pytest.mark.slow
def test_a_users_loop_counts_as_fit_does(cls):
    options = {"normalize_observations": True, "normalize_rewards": True, **spaces_of(random_for(cls)())}
    options |= {"recurrent_units": 3} if cls is kerasrl.PPO else {}
    looped, fitted = small(cls, **options), small(cls, **options)
    logs = play(looped, [random_for(cls)()], 48)
    fit(fitted, random_for(cls)(), 48, epochs=1)
    assert (looped.steps, looped.updates) == (fitted.steps, fitted.updates)
    assert np.isfinite([entry["loss"] for entry in logs]).all()
    assert float(looped._coder.moments[0].count) == float(looped._reward_scaler.moments.count) == 48


def test_streams_keep_their_episodes_apart():
    agent = recording(kerasrl.A2C, gamma=0.5, gae_lambda=1.0, rollout_steps=4, **spaces_of(Counter))
    play(agent, [Counter(), Counter()], 4)
    assert agent.seen[0]["return"] == pytest.approx([2 + agent.value([0, 2]) / 4, 2 + agent.value([0, 2]) / 2] * 2)
    agent = recording(kerasrl.DQN, gamma=0.5, n_step=2, warmup_steps=99, **spaces_of(Counter))
    play(agent, [Counter(), Counter()], 6)
    assert agent.replay.get(np.arange(6))["reward"].tolist() == [2, 2, 3.5, 3.5, 3, 3]


def test_a_clipped_action_is_learned_as_it_was_drawn():
    env = Steady(spaces.Box(0, 1, (1,)))
    agent = recording(kerasrl.A2C, rollout_steps=200, **spaces_of(env))
    play(agent, [env], 200)
    assert np.abs(agent.seen[0]["action"]).max() > 1


def test_impala_names_an_agent_that_fits():
    with pytest.raises(ValueError, match="use A2C or PPO"):
        small(kerasrl.IMPALA, **spaces_of(Counter)).observe([0, 0], 0, 0, [0, 1], False)


def logged(rows):
    columns = {"observation": rows[:, :2], "next_observation": rows[:, 2:4], "reward": rows[:, 4]}
    ends = rows[:, 3] == 3
    return columns | {"action": [0] * len(rows), "terminated": rows[:, 5] == 0, "truncated": ends & (rows[:, 5] > 0)}


def test_windows_join_only_rows_that_chain_up():
    agent = recording(kerasrl.DQN, gamma=0.5, n_step=3, **spaces_of(Counter))
    agent.replay.extend(logged(counted(9)[[0, 1, 2, 3, 5, 7, 6]]))
    assert agent.replay.get(np.arange(7))["reward"].tolist() == [2.75, 3.5, 3, 11, 13, 22, 21]
    assert agent.steps == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [1, np.nan, 3]}, "Row 1 has NaN as its reward"),
        ({"action": [0, 1, 2]}, "Row 2 has the action 2"),
        ({"action": [0, 1]}, r"actions with shape \(2,\)"),
        ({"terminated": ["False", "False", "True"]}, "`terminated` = 'False'"),
        ({"observation": np.ones((3, 5))}, r"shape \(3, 5\)"),
        ({"done": [0, 0, 1]}, "have the keys"),
        ({"action_mask": [[1, 1]] * 3}, "or neither"),
        ({"action_mask": [[0, 1]] * 3, "next_action_mask": [[1, 1]] * 3}, "its mask forbids"),
    ],
)
def test_bad_rows_are_named_and_nothing_is_stored(change, message):
    agent = recording(kerasrl.DQN, **spaces_of(Counter))
    with pytest.raises(ValueError, match=message):
        agent.replay.extend(logged(counted(3)) | change)
    assert len(agent.replay) == 0


def test_more_rows_than_the_capacity_are_refused():
    agent = recording(kerasrl.DQN, replay=kerasrl.ReplayBuffer(4), **spaces_of(Counter))
    with pytest.raises(ValueError, match=r"ReplayBuffer\(6\)"):
        agent.replay.extend(logged(counted(6)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gymnasium.wrappers.TransformObservation(Counter(), np.copy, None))
    for _ in range(2):
        env.reset(seed=0)
        for _ in range(3):
            env.step(1)
    agent = recording(kerasrl.DQN, gamma=0.5, n_step=1)
    agent.replay.extend(env.create_dataset("counter/test-v0"))
    np.testing.assert_array_equal(stored(agent), counted(6))


def one_state(actions, rewards):
    ones = np.ones((len(actions), 1))
    return {"observation": ones, "action": actions, "reward": rewards, "next_observation": ones, "terminated": ones}


def test_fit_without_an_environment_keeps_to_the_logged_actions():
    agent = small(kerasrl.DQN, Adam(0.01), conservative_weight=1.0, epsilon=0.0, **spaces_of(Steady()))
    with pytest.raises(ValueError, match=r"replay.extend"):
        fit(agent, None)
    # Without the conservative term, the unseen action would keep its value near 0 and win.
    agent.replay.extend(one_state([1] * 20, [-1.0] * 20))
    stop = keras.callbacks.EarlyStopping("val_episode_return", patience=5)
    logs = fit(agent, None, 200, validation_env=Steady, callbacks=[stop])
    assert (logs["steps"], agent.updates, len(agent.replay)) == ([100, 200], 200, 20)
    assert agent.act([1.0]) == 1


@pytest.mark.slow
def test_cloning_keeps_td3_near_the_data_and_a_filled_replay_skips_the_warm_up():
    env = Steady(spaces.Box(0, 10, (1,)))
    decaying = Adam(keras.optimizers.schedules.PolynomialDecay(0.01, 1500, 1e-4))
    agent = small(kerasrl.TD3, decaying, cloning_weight=20.0, noise=kerasrl.GaussianNoise(0.0), **spaces_of(env))
    actions = np.linspace(2, 4, 50)[:, None]
    agent.replay.extend(one_state(actions, actions[:, 0]))
    assert agent.act([1.0], deterministic=False) == agent.act([1.0])
    # Long enough for the critic to learn that the value is a.
    fit(agent, None, 3000)
    # With u = a / 5 - 1, the loss is 20 (u - mean u)^2 - a / |a|, least at a = 3.2. Uncloned, a would go to 10.
    assert agent.act([1.0])[0] == pytest.approx(3.2, abs=0.1)

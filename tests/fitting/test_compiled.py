"""Known answers, resuming and export, with the environment inside the compiled loop."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import ops
from keras.optimizers import SGD

import kerasrl
from tests import toys
from tests.agents.test_known_answers import learner
from tests.tensor_toys import Bandit, Counter, Cue, Random, Steady, random_for
from tests.toys import AGENTS, OFF_POLICY, ON_POLICY, action_space_for, assert_same_weights, fit, small

pytestmark = pytest.mark.filterwarnings("error:The environment is stepped from Python", "error:XLA cannot compile")
XLA = {"compile_with": {"jit_compile": True}}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}


@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.long
def test_truncation_bootstraps(cls):
    agent = learner(cls, gamma=0.9, **{"entropy_weight": 0.0} if cls is kerasrl.SAC else {})
    fit(agent, Steady(action_space_for(cls)), 12_000 if cls in ON_POLICY else 900, num_envs=2)
    assert agent.value([1.0]) == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.TD3])
def test_an_uneven_box_is_scaled_once(cls):
    space = spaces.Box(np.float32([-1, 0]), np.float32([1, 1000]))
    env = Bandit(
        space, lambda action: -ops.sum(ops.square((action - np.float32([-0.5, 800])) / np.float32([1, 500])), axis=1)
    )
    agent = learner(cls, 0.003) if cls in ON_POLICY else learner(cls, warmup_steps=300)
    fit(agent, env, 10_000 if cls in ON_POLICY else 1000)
    assert agent.act([1.0]) == pytest.approx([-0.5, 800], rel=0.15, abs=0.15)
    if cls in OFF_POLICY:
        warm_up = agent.replay.get(np.arange(300))["action"]
        assert np.quantile(warm_up, [0.1, 0.5, 0.9]) == pytest.approx([-0.8, 0, 0.8], abs=0.12)


@pytest.mark.parametrize("cls", [kerasrl.A2C, kerasrl.DQN])
def test_factored_actions_with_an_offset_are_learned(cls):
    space, best = spaces.MultiDiscrete([3, 2], start=[-1, 4]), np.int32([0, 5])
    agent = learner(cls)
    env = Bandit(space, lambda action: ops.sum(ops.cast(ops.equal(action, best), "float32"), axis=1))
    fit(agent, env, 400 if cls is kerasrl.DQN else 1500)
    assert agent.act([1.0]).tolist() == best.tolist()


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.IMPALA])
@pytest.mark.long
def test_recurrence_and_masks_reach_evaluate_and_export(cls, tmp_path):
    import tensorflow as tf

    options = {"batch_size": 64, **XLA} if cls is kerasrl.PPO else {}
    agent = learner(cls, recurrent_units=8, rollout_steps=128, **options)
    assert min(fit(agent, Cue(), 8000)["episode_return"]) >= 0
    assert agent.evaluate(Cue(), 20, verbose=0)["episode_return"] == 1
    assert agent.evaluate(Cue().as_gymnasium(), 6, verbose=0)["episode_return"] == 1
    agent.export(tmp_path / "policy")
    policy = tf.saved_model.load(tmp_path / "policy").signatures["serving_default"]
    mask, served = np.array([[True, True, False]] * 2), {"next_state": tf.zeros((2, 16))}
    for cues in ([0, 1], [2, 2], [2, 2]):
        served = policy(observation_cue=tf.constant(cues, "int64"), action_mask=mask, state=served["next_state"])
    assert served["action"].numpy().tolist() == [0, 1]


def test_dqn_never_takes_an_illegal_action():
    agent = small(kerasrl.DQN, epsilon=0.5)
    fit(agent, Cue(), 192, num_envs=2)
    steps = agent.replay.get(np.arange(192))
    assert set(steps["action"]) == {0, 1}
    assert not steps["next_action_mask"][:, 2].any()


def test_ppo_that_does_not_move_has_ratio_one():
    agent = small(kerasrl.PPO, SGD(0.0), recurrent_units=4, rollout_steps=96, normalize_observations=True)
    logs = fit(agent, Random(), 400, num_envs=3)
    assert max(logs["approx_kl"]) < 1e-7


def assert_happened(batch, n_step, gamma):
    """What `Counter` gives from each observation, wherever the window ends."""
    (name, start), (same, end) = batch["observation"].T, batch["next_observation"].T
    last = np.where(name % 2 == 0, 3, 4)
    np.testing.assert_array_equal(name, same)
    assert ((start < end) & (end <= np.minimum(start + n_step, last))).all()
    rewards = [sum(gamma**k * t for k, t in enumerate(np.arange(a, b) + 1)) for a, b in zip(start, end)]
    np.testing.assert_allclose(batch["reward"], rewards, rtol=1e-5)
    np.testing.assert_allclose(
        batch["discount"], np.where((end == 3) & (last == 3), 0, gamma ** (end - start)), rtol=1e-5
    )
    np.testing.assert_array_equal(batch["cost"], 10 * (start + 1))
    return np.mean(end == np.minimum(start + n_step, last))


class Checking(kerasrl.DQN):
    """Logs how many of its samples did not happen in a `Counter`, and how many windows are whole."""

    def train_step(self, data):
        (name, start), (same, end) = (ops.unstack(data[key], axis=1) for key in ("observation", "next_observation"))
        steps, last = end - start, ops.where(name % 2 == 0, 3.0, 4.0)
        reward = sum(ops.where(steps > k, 0.5**k * (start + k + 1), 0.0) for k in range(3))
        discount = ops.where(ops.logical_and(end == 3, last == 3), 0.0, 0.5**steps)
        errors = [name - same, data["reward"] - reward, data["discount"] - discount, data["cost"] - 10 * (start + 1)]
        whole = ops.cast(end == ops.minimum(start + 3, last), "float32")
        return {"loss": sum(ops.sum(ops.abs(error)) for error in errors), "whole": whole, "at": self.steps - 0}


@pytest.mark.parametrize(("capacity", "options"), [(1000, {}), (23, XLA)])
@pytest.mark.slow
def test_the_replay_holds_what_happened_whatever_a_callback_does(capacity, options, tmp_path):
    extras = {"cost": spaces.Box(0, 100, ())}
    agent = small(
        Checking,
        replay=kerasrl.ReplayBuffer(capacity),
        n_step=3,
        gamma=0.5,
        extras=extras,
        rollout_steps=6,
        **options,
        **toys.RAW,
    )
    logged = {"observation": [[1, 0]], "next_observation": [[1, 1]], "action": [0], "reward": [1], "cost": [10]}
    logged["terminated"], path, is_full = [False], tmp_path / "agent.weights.h5", capacity < 144
    deeds = [
        lambda: agent.save_weights(path),
        lambda: assert_happened(agent.replay.get(np.arange(len(agent.replay))), 3, 0.5),
        lambda: (
            agent.observe([1, 0], 0, 1, [1, 1], False, extras={"cost": 10}) if is_full else agent.replay.extend(logged)
        ),
        lambda: None,
        lambda: agent.load_weights(path),
        lambda: agent.evaluate(Counter(), 2, verbose=0),
        lambda: setattr(agent, "batch_size", 8),
        lambda: None,
    ]
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: deeds[epoch]())
    logs = fit(agent, Counter(), 8 * 36, epochs=8, num_envs=3, callbacks=[callback])
    assert max(logs["loss"]) < 1e-3
    assert min(logs["whole"]) > 0.6
    assert logs["steps"] == [36, 72, 108, 144 + is_full, 180 + is_full, 72, 108, 144]
    # The mean of the steps after each of an epoch's six cycles.
    assert logs["at"][1] == pytest.approx(57, abs=2)
    assert len(agent.replay) == min(capacity, 144)
    assert assert_happened(agent.replay.get(np.arange(len(agent.replay))), 3, 0.5) > 0.6


def test_normalisers_see_what_the_host_would():
    agent = small(kerasrl.DQN, gamma=0.0, n_step=1, **NORMALIZED, **XLA)
    fit(agent, Counter(), 320, num_envs=4)
    steps = agent.replay.get(np.arange(320))
    raw = steps["observation"]
    coded = np.asarray(agent.encode(raw))
    np.testing.assert_allclose(coded, (raw - raw.mean(axis=0)) / raw.std(axis=0), atol=1e-4)
    assert float(agent._reward_scaler.scale()) == pytest.approx(np.sqrt(np.mean(steps["reward"] ** 2)), rel=1e-5)


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.IMPALA, kerasrl.DQN, kerasrl.SAC])
@pytest.mark.long
def test_resuming_is_exact_and_files_cross_between_kinds(cls, tmp_path):
    options = {"replay": kerasrl.ReplayBuffer(50), "n_step": 2, "updates_per_step": 0.3} if cls in OFF_POLICY else {}
    agent = small(cls, **NORMALIZED, **options)
    host_logs = fit(agent, toys.random_for(cls), num_envs=2)
    assert fit(agent, random_for(cls), num_envs=2).keys() == host_logs.keys()
    agent.save(tmp_path / "agent.keras")
    loaded = kerasrl.load_agent(tmp_path / "agent.keras")
    for each in (agent, loaded):
        fit(each, random_for(cls), num_envs=2)
    assert_same_weights(agent, loaded)
    assert np.isfinite(fit(loaded, toys.random_for(cls), num_envs=2)["loss"]).all()
    assert loaded.steps == 256


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.DDPG])
@pytest.mark.slow
def test_sharing_a_call_changes_nothing(cls):
    options = {"noise": kerasrl.OrnsteinUhlenbeckNoise(), "updates_per_step": 0.3} if cls is kerasrl.DDPG else {}
    batches, episodes = [], []

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            batches.append(logs["steps"])

        def on_episode_end(self, episode, logs):
            episodes.append((episode, logs["episode_return"], logs["info"]["cost"]))

    shared, watched = small(cls, **options), small(cls, **options)
    env = Counter(action_space_for(cls))
    logs = [
        fit(agent, env, 96, num_envs=2, info_keys=["cost"], callbacks=callbacks)
        for agent, callbacks in ((shared, []), (watched, [Watch()]))
    ]
    assert_same_weights(shared, watched)
    assert batches == list(range(16, 97, 16))
    assert [number for number, *_ in episodes] == list(range(logs[0]["episodes"][-1]))
    assert {episode[1:] for episode in episodes} == {(6, 30), (10, 40)}
    for key in ("episode_return", "cost", "loss", "reward_per_step"):
        assert logs[0][key] == pytest.approx(logs[1][key], rel=1e-5)
    assert logs[0]["cost"] == pytest.approx([10 * length for length in logs[0]["episode_length"]])


def test_extras_and_schedules_reach_an_on_policy_rollout():
    class Costly(kerasrl.A2C):
        def prepare_rollout(self, data):
            return super().prepare_rollout({**data, "error": data["cost"] - 10 * data["next_observation"][..., 1]})

        def compute_losses(self, data):
            loss, logs = super().compute_losses(data)
            return loss, {**logs, "error": ops.abs(data["error"]), "weight": self.entropy_weight}

    falling = keras.optimizers.schedules.PolynomialDecay(1.0, 64, 0.0)
    logs = fit(small(Costly, extras={"cost": spaces.Box(0, 100, ())}, entropy_weight=falling, **toys.RAW), Counter())
    assert logs["error"] == [0, 0]
    assert logs["weight"] == pytest.approx([0.625, 0.125])


def test_priorities_set_the_shares_inside_the_loop_and_reach_the_host():
    class Favouring(kerasrl.DQN):
        def train_step(self, data):
            first = ops.cast(data["observation"][:, 1] == 0, "float32")
            logs = {
                "first": first,
                "undone": kerasrl.ops.weighted_mean(first, data["weight"] / ops.mean(data["weight"])),
            }
            return {"loss": ops.zeros(()), "priority": 1 + 8 * first, **logs}

    replay = kerasrl.PrioritizedReplayBuffer(4000, alpha=1.0, beta=1.0)
    agent = small(Favouring, replay=replay, batch_size=512, n_step=1, **toys.RAW)
    logs = fit(agent, Counter(), 1600, num_envs=2)
    stored = np.mean(replay.get(np.arange(1600))["observation"][:, 1] == 0)
    expected = 9 * stored / (9 * stored + 1 - stored)
    assert logs["first"][1] == pytest.approx(expected, abs=0.03)
    assert logs["undone"][1] == pytest.approx(stored, abs=0.03)
    assert np.mean(replay.sample(20_000)["observation"][:, 1] == 0) == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_an_off_policy_agent_learns_to_remember_inside_the_loop():
    replay = kerasrl.PrioritizedReplayBuffer(5000)
    agent = learner(
        kerasrl.DQN, recurrent_units=8, sequence_length=3, burn_in=0, batch_size=48, epsilon=0.5, replay=replay
    )
    fit(agent, Cue(), 1200, num_envs=4)
    assert agent.evaluate(Cue(), 40, verbose=0)["episode_return"] == 1


@pytest.mark.parametrize("cls", [kerasrl.A2C, kerasrl.DQN])
@pytest.mark.slow
def test_cloning_goes_on_inside_the_loop_as_on_the_host(cls):
    """With a rate of 0 for all else, only cloning moves the weights, whatever the environment gives."""
    agents = [
        small(cls, SGD(0.0), observation_space=Steady.observation_space, action_space=spaces.Discrete(2), **toys.RAW)
        for _ in range(2)
    ]
    for agent, env in zip(agents, (Steady(), toys.Steady)):
        agent.imitate({"observation": [[1.0]] * 9, "action": [1] * 9}, 1, rehearsal_updates=10, verbose=0)
        taught = agent.get_weights()
        fit(agent, env, 192)
        assert not np.array_equal(taught[0], agent.get_weights()[0])
        assert agent._parts.regularizer.cloning is None
    for ours, theirs in zip(*(agent.get_weights() for agent in agents)):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)

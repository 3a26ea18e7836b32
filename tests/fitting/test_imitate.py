import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from tests.agents.test_masks import Masked
from tests.tasks import Cue, Sign, demonstrate
from tests.toys import AGENTS, Counter, action_space_for, assert_same_weights, fit, small


class Threshold(Cue):
    """One step, in which the observation lies far from 0. Only a normalised network can tell its two values apart."""

    observation_space = spaces.Box(0, 2000, (2,), np.float32)

    def __init__(self, action_space=None):
        super().__init__(action_space, delay=0)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] + 1000, {}


def student(cls, env, **options):
    return small(cls, observation_space=env.observation_space, action_space=env.action_space, **options)


def score(agent, env):
    return agent.evaluate(env, 20, seed=100, verbose=0)["episode_return"]


@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.long
def test_every_agent_clones_keeps_it_and_resumes_exactly(cls, tmp_path):
    def make():
        return Threshold(action_space_for(cls))

    agent = student(cls, make(), normalize_observations=True)
    options = {"batch_size": 16, "learning_rate": 0.01, "rehearsal_updates": 40, "verbose": 0}
    logs = agent.imitate(demonstrate(make(), 100), 8, 0.2, **options).history
    assert logs["val_loss"][-1] < logs["loss"][0] - 0.1
    assert (score(agent, make()), agent.steps, agent.updates) == (1, 0, 0)
    logs = fit(agent, make, 32, num_envs=2, validation_env=make)
    assert logs["val_episode_return"] == [1, 1]
    # No action was random.
    assert cls is kerasrl.DQN or logs["episode_return"][0] > 0.8

    agent.save(tmp_path / "agent.keras")
    loaded = kerasrl.load_agent(tmp_path / "agent.keras")
    for each in (agent, loaded):
        fit(each, make, 32, num_envs=2)
    assert_same_weights(agent, loaded)


def test_the_critic_learns_first_and_then_rewards_take_over(tmp_path):
    env = Threshold()
    wrong = demonstrate(env, 64)
    wrong["action"] = 1 - wrong["action"]
    agent = student(kerasrl.PPO, env, normalize_observations=True, entropy_weight=0.1, rollout_steps=64, batch_size=64)
    agent.optimizer.learning_rate = 0.03
    critic = agent.critic.get_weights()
    agent.imitate(wrong, 5, learning_rate=0.01, rehearsal_updates=20, verbose=0)
    np.testing.assert_equal(agent.critic.get_weights(), critic)
    agent.save_weights(tmp_path / "during.weights.h5")

    observation = wrong["observation"][0]
    taught = agent.action_probabilities(observation)[wrong["action"][0]]
    fit(agent, Threshold, 128)
    assert agent.action_probabilities(observation)[wrong["action"][0]] > taught
    assert (agent.critic.get_weights()[0] != critic[0]).any()
    fit(agent, Threshold, 2000)
    assert score(agent, env) == 1
    agent.save_weights(tmp_path / "after.weights.h5")
    assert (tmp_path / "after.weights.h5").stat().st_size < (tmp_path / "during.weights.h5").stat().st_size


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.TD3])
@pytest.mark.slow
def test_a_recurrent_agent_clones_from_memory(cls):
    env = Cue(action_space_for(cls))
    agent = student(cls, env, recurrent_units=8, sequence_length=3)
    steps = demonstrate(env, 60)
    agent.imitate(steps, 6, 0.1, batch_size=12, learning_rate=0.01, verbose=0)
    assert score(agent, env) == 1
    del steps["terminated"]
    with pytest.raises(ValueError, match="where episodes end"):
        agent.imitate(steps)


def test_stock_callbacks(tmp_path):
    env = Threshold()
    agent = student(kerasrl.DQN, env, normalize_observations=True)
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.0 if epoch else 0.01),
        keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
    ]
    logs = agent.imitate(demonstrate(env, 50), validation_split=0.2, callbacks=callbacks, verbose=0).history
    assert logs["val_loss"] == [logs["val_loss"][0]] * 2
    assert float(agent.optimizer.learning_rate) == pytest.approx(1e-3)
    np.testing.assert_equal(agent.target_network.get_weights(), agent.network.get_weights())
    np.testing.assert_equal(
        kerasrl.load_agent(tmp_path / "best.keras").network.get_weights(), agent.network.get_weights()
    )


def test_masks_count():
    agent = student(kerasrl.PPO, Masked())
    steps = {"observation": np.zeros((3, 3)), "action": [-1, 0, 1], "action_mask": np.eye(3)}
    assert agent.imitate(steps, 1, verbose=0).history["loss"] == [0]
    with pytest.raises(ValueError, match="Row 1 of the demonstrations has an action that its mask forbids"):
        agent.imitate(steps | {"action": [-1, -1, 1]})


def test_a_minari_dataset_builds_the_agent(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gymnasium.wrappers.TransformObservation(Counter(), np.copy, None))
    for seed in range(3):
        env.reset(seed=seed)
        for _ in range(3):
            env.step(1)
    agent = kerasrl.A2C()
    agent.imitate(env.create_dataset("counter/ones-v0"), verbose=0)
    assert agent.act([1, 1]) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_masks": np.ones((2, 2))}, "Received: .*action_masks"),
        ({"action": [0, 2]}, "Row 1 .* the action 2"),
        ({"observation": [[0, 0], [0, np.nan]]}, "Row 1 .* NaN"),
        ({"observation": [], "action": []}, "no step"),
    ],
)
def test_bad_demonstrations_change_nothing(changes, message):
    agent = student(kerasrl.PPO, Cue(), normalize_observations=True)
    with pytest.raises(ValueError, match=message):
        agent.imitate({"observation": np.ones((2, 2)), "action": [0, 1]} | changes)
    assert_same_weights(agent, student(kerasrl.PPO, Cue(), normalize_observations=True))


@pytest.mark.parametrize("options", [{}, {"recurrent_units": 4, "sequence_length": 4}])
@pytest.mark.slow
def test_a_backup_resumes_it_exactly(options, tmp_path):
    def run(folder, dies_in=None):
        def die(epoch, _):
            if epoch == dies_in:
                raise OSError("killed")

        agent = small(kerasrl.PPO, observation_space=Cue.observation_space, action_space=Cue().action_space, **options)
        callbacks = [
            keras.callbacks.BackupAndRestore(tmp_path / folder),
            keras.callbacks.LambdaCallback(on_epoch_begin=die),
        ]
        return agent, agent.imitate(demonstrate(Cue(), 20), 4, 0.2, callbacks, batch_size=16, verbose=0)

    whole, _ = run("whole")
    with pytest.raises(OSError, match="killed"):
        run("broken", dies_in=2)
    with pytest.raises(ValueError, match="This backup is from `imitate`"):
        fit(small(kerasrl.PPO, **options), Cue(), callbacks=[keras.callbacks.BackupAndRestore(tmp_path / "broken")])
    resumed, history = run("broken")
    assert history.epoch == [2, 3]
    for agent in (whole, resumed):
        fit(agent, Cue(), 32)
    assert_same_weights(whole, resumed)


def test_it_learns_from_a_rule():
    def rule(observation):
        return int(observation[1] < 0)

    agent = small(kerasrl.PPO)
    agent.imitate(rule, 5, env=Sign, episodes=50, learning_rate=0.02, verbose=0)
    assert agent.predict(np.float32([[0, -0.5], [0, 0.5]])).tolist() == [1, 0] and agent.steps == 0
    with pytest.raises(ValueError, match="needs an environment"):
        agent.imitate(rule)
    with pytest.raises(ValueError, match="apply to a rule"):
        agent.imitate(agent.collect(Sign, 1), env=Sign)

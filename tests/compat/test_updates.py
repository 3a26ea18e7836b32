"""What each argument does to an update. The memory mostly holds one step, again and again, so samples are known."""

import keras
import numpy as np
import pytest

from kerasrl.compat.agents import DDPGAgent, DQNAgent
from kerasrl.compat.memory import SequentialMemory
from kerasrl.compat.policy import EpsGreedyQPolicy, GreedyQPolicy, LinearAnnealedPolicy
from kerasrl.compat.random import GaussianWhiteNoiseProcess
from tests.compat.parts import NEVER, Counter, Recorder, ddpg, ddpg_arguments, dqn, linear, stored


def run(agent, steps, length=9):
    """Each episode is one step from the observation 1 to 2. It terminates if `length` is 1."""
    recorder = Recorder()
    agent.fit(Counter(length), steps, callbacks=[recorder], verbose=0, nb_max_episode_steps=1)
    return recorder


def target(agent):
    return agent._learner.target_network.get_weights()[0].ravel().tolist()


def test_defaults_are_keras_rls():
    shared = {"gamma": 0.99, "batch_size": 32, "train_interval": 1, "delta_clip": np.inf, "processor": None}
    agent = DQNAgent(linear([[1, 2]]), nb_actions=2, memory=SequentialMemory(9, window_length=1))
    flags = {"enable_double_dqn": False, "enable_dueling_network": False, "dueling_type": "avg"}
    assert vars(agent).items() >= {**shared, **flags, "nb_steps_warmup": 1000, "target_model_update": 10_000}.items()
    assert (type(agent.policy), agent.policy.eps, type(agent.test_policy)) == (EpsGreedyQPolicy, 0.1, GreedyQPolicy)
    warmups = {"nb_steps_warmup_actor": 1000, "nb_steps_warmup_critic": 1000}
    assert vars(DDPGAgent(**ddpg_arguments())).items() >= {**shared, **warmups, "target_model_update": 1e-3}.items()


def test_dqn_update_and_its_metrics():
    agent = dqn(nb_steps_warmup=0, gamma=0.75, learning_rate=0.25, metrics=["mae"], target_model_update=0.5)
    recorder = run(agent, 3)
    assert agent.metrics_names == ["loss", "mae", "mean_q"]
    # Q is 2 against 1 + 0.75 * 4. Then it is 2.5, the target network's is 2.25, and the error 1 + 0.75 * 4.5 - 2.5.
    expected = [[np.nan] * 3, [2, 2, 2], [1.875**2 / 2, 1.875, 2.5]]
    np.testing.assert_allclose([logs["metrics"] for logs in recorder.steps], expected, rtol=1e-6)
    assert agent.model.get_weights()[0].tolist() == [[1, 2.5 + 1.875 / 4]]


def test_termination_ends_the_return_and_delta_clip_bounds_the_error():
    with pytest.warns(UserWarning, match="delta_range"):
        agent = dqn(linear([[1, 5]]), nb_steps_warmup=0, delta_range=(-0.5, 0.5))
    assert agent.delta_clip == 0.5
    assert run(agent, 2, length=1).metric("loss")[1] == pytest.approx(0.5 * (4 - 0.25))


@pytest.mark.parametrize(("double", "error"), [(False, 1 + 4 - 3), (True, 1 + 2 - 3)])
def test_double_dqn_lets_the_model_choose(double, error):
    agent = dqn(nb_steps_warmup=0, gamma=1, enable_double_dqn=double, target_model_update=0)
    agent.model.set_weights([np.array([[3.0, 0.0]])])
    assert run(agent, 2).metric("loss")[1] == pytest.approx(error**2 / 2)


def test_warmup_annealing_and_hard_updates_count_the_steps_of_each_fit():
    policy = LinearAnnealedPolicy(EpsGreedyQPolicy(), "eps", 1.0, 0.0, 0.0, nb_steps=10)
    agent = dqn(policy=policy, nb_steps_warmup=2, train_interval=2, target_model_update=5, learning_rate=0.1)
    for _ in range(2):
        np.testing.assert_allclose(run(agent, 7).metric("mean_eps"), [np.nan] * 4 + [0.6, np.nan, 0.4])
        # Copied at step 5, and the model has moved on at step 6.
        assert target(agent) != agent.model.get_weights()[0].ravel().tolist()
    run(agent, 6)
    assert target(agent) == agent.model.get_weights()[0].ravel().tolist()


@pytest.mark.parametrize(("kind", "values"), [("avg", [9, 11]), ("max", [8, 10]), ("naive", [11, 13])])
def test_dueling_head_replaces_the_last_layer(kind, values):
    agent = dqn(enable_dueling_network=True, dueling_type=kind)
    agent.model.set_weights([np.array([[10.0, 1.0, 3.0]]), np.zeros(3)])
    assert agent.compute_q_values([[1.0]]).tolist() == values


@pytest.mark.parametrize("action_first", [True, False])
def test_ddpg_update_with_an_optimizer_each(action_first):
    optimizers = [keras.optimizers.SGD(0.5), keras.optimizers.SGD(0.125)]
    agent = ddpg(optimizers, action_first, gamma=0.5, nb_steps_warmup_actor=0, nb_steps_warmup_critic=0)
    # Q is 2 * 5 + 3 against 1 + 0.5 * (2 * 10 + 6), so the error is 1.
    assert run(agent, 2).steps[1]["metrics"] == pytest.approx([0.5, 13])
    np.testing.assert_allclose(agent.critic.get_weights()[0], [[2 + 5 / 8], [3 + 1 / 8]])
    np.testing.assert_allclose(agent.actor.get_weights()[0], [[5 + 0.5 * (2 + 5 / 8)]])


@pytest.mark.parametrize(("early", "late"), [("actor", "critic"), ("critic", "actor")])
def test_each_ddpg_network_waits_for_its_own_warmup(early, late):
    agent = ddpg(**{f"nb_steps_warmup_{early}": 0, f"nb_steps_warmup_{late}": 2})
    first = {name: getattr(agent, name).get_weights()[0] for name in (early, late)}

    def moved():
        return {name for name, kernel in first.items() if (getattr(agent, name).get_weights()[0] != kernel).any()}

    assert np.isnan(run(agent, 3).metric("loss")[2]) == (late == "critic")
    assert moved() == {early}
    run(agent, 4)
    assert moved() == {early, late}


def test_ddpg_actions_are_neither_squashed_nor_clipped_and_only_training_adds_noise():
    noise = GaussianWhiteNoiseProcess(mu=0.5, sigma=0)
    agent, env = ddpg(random_process=noise, nb_steps_warmup_actor=NEVER, nb_steps_warmup_critic=NEVER), Counter(2)
    agent.fit(env, 2, verbose=0)
    agent.test(env, visualize=False, verbose=0)
    assert np.ravel(env.actions).tolist() == [5.5, 10.5, 5, 10]
    assert stored(agent)["action"] == [[5.5], [10.5]]

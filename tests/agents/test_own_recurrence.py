"""A user's recurrent policy, through `initial_state` and `policy_step`."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from keras import layers, ops

import kerasrl
from kerasrl.ops import Categorical, EpsilonGreedy
from tests.toys import RAW, VECTOR, Counter, Random, fit, recording, small

SPACES = {"observation_space": VECTOR, "action_space": spaces.Discrete(2)}


class WithLSTM:
    """Its state is nested, starts away from 0, and counts the episode's steps in an integer."""

    def build_networks(self):
        self.cell, self.head = layers.LSTMCell(4), layers.Dense(3)
        self.cell.build((None, 3))
        self.head.build((None, 4))

    @property
    def policy_variables(self):
        return self.cell.trainable_variables + self.head.trainable_variables

    def initial_state(self, batch_size):
        memory = ops.full((batch_size, 4), 0.5), ops.full((batch_size, 4), -1.0)
        return {"memory": memory, "age": ops.ones((batch_size,), "int32")}

    def policy_step(self, observation, state, action_mask):
        output, memory = self.cell(observation, state["memory"])
        return Categorical(5 * self.head(output)[:, :2], action_mask), {"memory": memory, "age": state["age"] + 1}

    def state_value(self, observation, action_mask=None, state=None):
        return self.head(self.cell(observation, state["memory"])[0])[:, 2] + ops.cast(state["age"], "float32")

    def compute_losses(self, data):
        loss, logs = super().compute_losses(data)
        policy, value = self.policy_and_value(data)
        errors = ops.abs(policy.log_prob(data["action"]) - data["log_prob"]) + ops.abs(value - data.get("value", value))
        return loss, {**logs, "error": ops.max(errors * data["weight"])}


@keras.saving.register_keras_serializable("tests")
class LSTMPPO(WithLSTM, kerasrl.PPO):
    pass


class LSTMIMPALA(WithLSTM, kerasrl.IMPALA):
    pass


def by_hand(agent, observations):
    """The best action at each step of one episode, and the last state as one vector."""
    state, actions = agent.initial_state(1), []
    for observation in observations:
        policy, state = agent.policy_step(ops.convert_to_tensor(observation[None]), state, None)
        actions.append(int(policy.mode()[0]))
    return actions, np.concatenate([np.ravel(part) for part in keras.tree.flatten(state)])


def observations():
    return np.random.default_rng(0).uniform(-1, 1, (12, 3)).astype(np.float32)


@pytest.mark.parametrize(
    ("cls", "jit", "vector"), [(LSTMPPO, True, False), (LSTMPPO, False, True), (LSTMIMPALA, False, False)]
)
def test_learning_replays_what_acting_saw(cls, jit, vector):
    agent = small(cls, keras.optimizers.SGD(0.0), compile_with={"jit_compile": jit}, rollout_steps=8)

    def make():
        return Random(length=3)

    history = fit(agent, SyncVectorEnv([make, make]), 32) if vector else fit(agent, make, 32, num_envs=2)
    assert max(history["error"]) < 1e-5


def test_it_trains_and_is_saved_and_played(tmp_path):
    agent = small(LSTMPPO, rollout_steps=8, **SPACES, **RAW)
    before = agent.cell.get_weights()
    fit(agent, Random, 16, num_envs=2)
    assert not any(map(np.array_equal, before, agent.cell.get_weights()))
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    expected, last = by_hand(agent, observations())
    assert len(set(expected)) == 2
    for _ in range(2):
        loaded.reset_state()
        assert [loaded.act(observation) for observation in observations()] == expected
    assert loaded.value(observations()[0]) == pytest.approx(13, abs=2)
    for call in (loaded.predict, loaded):
        state = None
        for observation, action in zip(observations(), expected):
            actions, state = call(observation[None], state=state)
            assert actions[0] == action
        np.testing.assert_allclose(state[0], last, atol=1e-5)


def test_export_starts_from_the_initial_state(tmp_path):
    import tensorflow as tf

    agent = small(LSTMPPO, **SPACES)
    agent.export(tmp_path / "policy")
    serve = tf.saved_model.load(str(tmp_path / "policy")).signatures["serving_default"]
    expected, last = by_hand(agent, observations())
    state = by_hand(agent, [])[1][None].astype(np.float32)
    for observation, action in zip(observations(), expected):
        result = serve(observation=tf.constant(observation[None]), state=tf.constant(state))
        assert result["action"][0] == action
        state = result["next_state"]
    np.testing.assert_allclose(state[0], last, atol=1e-5)


def test_an_off_policy_agent_acts_with_state_and_learns_from_single_steps():
    class Alternating(kerasrl.DQN):
        def initial_state(self, batch_size):
            return ops.ones((batch_size,), "int32")

        def policy_step(self, observation, state, action_mask):
            return EpsilonGreedy(ops.one_hot(state, 2), 0.0), 1 - state

    agent = recording(Alternating, warmup_steps=0)
    fit(agent, Counter, 32, num_envs=2)
    assert agent.seen
    for data in agent.seen:
        assert data["action"].shape == (16,) and "initial_state" not in data
        np.testing.assert_array_equal(data["action"], 1 - data["observation"][:, 1] % 2)
    assert [agent.act([0, 0]) for _ in range(3)] == [1, 0, 1]


def test_a_state_of_another_shape_is_named():
    class Forgetful(LSTMPPO):
        def policy_step(self, observation, state, action_mask):
            return super().policy_step(observation, state, action_mask)[0], state["memory"]

    with pytest.raises(ValueError, match="a state like `initial_state`'s"):
        small(Forgetful, **SPACES).act(np.zeros(3))


@pytest.mark.parametrize("cls", [kerasrl.A2C, kerasrl.PPO])
def test_a_rollout_of_a_prime_length_is_padded(cls):
    passes = {"update_epochs": 1, "batch_size": 64} if cls is kerasrl.PPO else {}
    agent = recording(cls, recurrent_units=2, rollout_steps=74, **passes)
    fit(agent, lambda: Counter(length=5), 74, epochs=1, num_envs=2)
    assert all(data["weight"].shape[1] == 16 for data in agent.seen)
    steps = np.concatenate([data["observation"][data["weight"] > 0] @ [5, 1] for data in agent.seen])
    assert sorted(steps) == sorted([*range(37)] * 2)
    for data in agent.seen:
        policy, value = agent.policy_and_value(keras.tree.map_structure(ops.convert_to_tensor, data))
        for ours, theirs in ((policy.log_prob(data["action"]), data["log_prob"]), (value, data["value"])):
            np.testing.assert_allclose(ours * data["weight"], theirs * data["weight"], atol=1e-5)

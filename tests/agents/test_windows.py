"""The hooks for learning through time, for targets and for schedules."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasrl
from kerasrl.ops import Categorical, EpsilonGreedy, select
from tests import tensor_toys
from tests.tasks import Cue
from tests.toys import RAW, Counter, Steady, fit, recording, small


class OwnCell(kerasrl.DQN):
    def build_networks(self):
        self.cell, self.network = keras.layers.LSTMCell(8), keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
        self.cell.build((None, 2))

    def default_optimizers(self):
        return {"optimizer": (keras.optimizers.Adam(0.02), self.trainable_variables)}

    def initial_state(self, batch_size):
        return [ops.zeros((batch_size, 8)), ops.zeros((batch_size, 8))]

    def policy_step(self, observation, state, action_mask):
        output, state = self.cell(observation, state)
        return EpsilonGreedy(self.network(output), 0.5), state


class ThroughTime(OwnCell):
    """Learns each step's reward, which is enough where only the last action counts."""

    window = 4

    def train_step(self, data):
        def loss():
            values = self.unroll(data, data["initial_state"])[0].values
            return self.value_loss(data["reward"], select(values, data["action"]), data["weight"])

        return {"loss": self.minimize(self.optimizer, self.trainable_variables, loss)}


@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_own_cell_learns_through_time_from_a_replay(jit_compile):
    agent = small(ThroughTime, batch_size=64, n_step=1, compile_with={"jit_compile": jit_compile}, **RAW)
    fit(agent, lambda: Cue(delay=2), 1200)
    assert agent.evaluate(Cue(delay=2), 20, verbose=0)["episode_return"] == 1


def test_an_own_cell_is_refused_where_it_would_not_learn():
    with pytest.raises(ValueError, match="single steps cannot train that"):
        fit(small(OwnCell), Cue)
    with pytest.raises(ValueError, match="`window` is for a `train_step` of your own"):
        kerasrl.DQN(window=4)


class Echo:
    """Its state counts the episode's steps, and it takes the action that it did not take last."""

    def initial_state(self, batch_size):
        return ops.zeros((batch_size,))

    def policy_step(self, observation, state, action_mask, previous):
        logits = 100 * ops.one_hot(1 - previous.action, 2)
        return Categorical(logits + 0 * previous.reward[:, None]), state + 1


@pytest.mark.parametrize("cls", [kerasrl.DQN, kerasrl.PPO])
@pytest.mark.parametrize("own_loop", [False, True])
def test_batches_hold_the_stored_state_and_the_step_before(cls, own_loop):
    options = {"window": 2, "n_step": 1, "warmup_steps": 0} if cls is kerasrl.DQN else {"sequence_length": 2}
    env = Counter()
    agent = recording(
        type("Echoing", (Echo, cls), {"train_step": None}),
        observation_space=env.observation_space,
        action_space=env.action_space,
        **options,
    )
    if own_loop:
        seen, reward = env.reset()[0].copy(), None
        for _ in range(32):
            action = agent.act(seen, reward=reward)
            following, reward, *ends, _ = env.step(action)
            agent.observe(seen, action, reward, following, *ends)
            agent.update()
            seen = (env.reset()[0] if any(ends) else following).copy()
            any(ends) and agent.reset_state()
    else:
        fit(agent, Counter, 32, num_envs=2)
    assert agent.seen
    for data in agent.seen:
        (episode, step), real = np.moveaxis(data["observation"], -1, 0), data["weight"] > 0
        np.testing.assert_array_equal(data["initial_state"][real[:, 0]], step[:, 0][real[:, 0]])
        np.testing.assert_array_equal(data["action"][real], 1 - step[real] % 2)
        np.testing.assert_array_equal(data["previous"].action[real], step[real] % 2)
        np.testing.assert_array_equal(data["previous"].reward[real], np.where(step, 10 * episode + step, 0)[real])


def test_the_compiled_loop_gives_the_step_before():
    class Checking(Echo, kerasrl.DQN):
        def train_step(self, data):
            step, previous = data["observation"][..., 1], data["previous"]
            errors = (
                previous.reward - step,
                data["initial_state"] - step[:, 0],
                ops.cast(previous.action, "float32") - step % 2,
            )
            return {"loss": sum(ops.sum(ops.abs(error)) for error in errors)}

    agent = small(Checking, window=3, n_step=1, warmup_steps=0, **RAW)
    assert fit(agent, tensor_toys.Counter(), num_envs=2)["loss"] == [0, 0]


def test_a_forgotten_reward_is_named():
    env = Counter()
    agent = small(
        type("Echoing", (Echo, kerasrl.PPO), {}), observation_space=env.observation_space, action_space=env.action_space
    )
    actions, state = agent.predict([[0, 0]])
    with pytest.raises(ValueError, match=r"state\[:, -1\] = rewards"):
        agent.predict([[0, 1]], state=state)
    state[:, -1] = 1
    assert [*actions, *agent.predict([[0, 1]], state=state)[0], agent.act([0, 0])] == [1, 0, 1]
    with pytest.raises(ValueError, match="Pass the last step's `reward`"):
        agent.act([0, 1])


def test_a_target_of_a_target_lags_and_each_has_its_own_pace():
    class Lagging(kerasrl.DQN):
        def build_networks(self):
            super().build_networks()
            self.older, self.own = self.add_target(self.target_network), self.add_target(self.network)

        def train_step(self, data):
            self.network.weights[-1].assign_add(ops.ones(2))
            if self.by_hand:
                self.own.follow(0.5, when=self.updates == 3)
            else:
                self.update_targets()
            return {"loss": ops.zeros(())}

    for by_hand, expected in ((False, [4, 3, 4]), (True, [0, 0, 2])):
        agent = small(type("Paced", (Lagging,), {"by_hand": by_hand}), target_update_period=1)
        fit(agent, Steady, 32)
        assert [float(each.weights[-1][0]) for each in (agent.target_network, agent.older, agent.own)] == expected


@keras.saving.register_keras_serializable("tests")
class Bold(kerasrl.A2C):
    bonus = kerasrl.Scheduled()

    def __init__(self, bonus=0.0, **kwargs):
        super().__init__(**kwargs)
        self.bonus = bonus

    def train_step(self, data):
        return {**super().train_step(data), "bonus": self.bonus}


@pytest.mark.parametrize("env", [Steady, tensor_toys.Steady])
def test_an_own_setting_can_be_a_schedule(env, tmp_path):
    agent = small(Bold, bonus=keras.optimizers.schedules.PolynomialDecay(1.0, 128, 0.0))
    assert fit(agent, env)["bonus"] == pytest.approx([1 - 24 / 128, 1 - 56 / 128])
    agent.save(tmp_path / "agent.keras")
    assert kerasrl.load_agent(tmp_path / "agent.keras").bonus == pytest.approx(0.5)
    agent.bonus = -2
    assert fit(agent, env)["bonus"] == [-2, -2]

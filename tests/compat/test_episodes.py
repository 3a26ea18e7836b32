"""What passes between the environment, the processor, the memory and the model."""

import pickle

import keras
import numpy as np
import pytest

from kerasrl.compat.core import Processor
from kerasrl.compat.memory import SequentialMemory
from kerasrl.compat.policy import Policy
from tests.compat.parts import Counter, Recorder, ddpg, dqn, linear, stored


def test_windows_start_from_zeros_in_each_episode():
    agent = dqn(window=3)
    history = agent.fit(Counter(3), 5, verbose=0).history
    steps = stored(agent)
    assert steps["observation"] == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 1], [0, 1, 2]]
    assert steps["next_observation"] == [[0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 1, 2], [1, 2, 3]]
    assert steps["discount"] == [1, 1, 0, 1, 1]
    assert history == {"episode_reward": [3], "nb_episode_steps": [3], "nb_steps": [3]}


def test_windows_may_cross_episodes():
    agent = dqn(window=3, memory=SequentialMemory(9, window_length=3, ignore_episode_boundaries=True))
    agent.fit(Counter(2), 4, verbose=0)
    assert stored(agent)["observation"] == [[0, 0, 1], [0, 1, 2], [2, 3, 1], [3, 1, 2]]


def test_memory_keeps_its_limit_through_pickle_and_ignores_tests():
    agent = dqn(memory=SequentialMemory(4, window_length=1))
    agent.fit(Counter(), 2, verbose=0)
    assert agent.test(Counter(), 2, visualize=False).history == {"episode_reward": [3, 3], "nb_steps": [3, 3]}
    other = dqn(memory=pickle.loads(pickle.dumps(agent.memory)))
    other.fit(Counter(), 1, verbose=0)
    assert stored(other)["next_observation"] == [[2], [3], [2]]
    other.fit(Counter(), 9, verbose=0)
    assert other.memory.nb_entries == 4


class OldTimeLimit(Counter):
    def step(self, action):
        observation, reward, done, _ = super().step(action)
        return observation, reward, done, {"TimeLimit.truncated": done}


class NewTimeLimit(Counter):
    def reset(self):
        return super().reset(), {}

    def step(self, action):
        observation, reward, done, info = super().step(action)
        return observation, reward, False, done, info


@pytest.mark.parametrize(
    ("env", "cap", "discount"),
    [(Counter(9), 2, 1), (OldTimeLimit(2), None, 1), (NewTimeLimit(2), None, 1), (Counter(2), 2, 0)],
)
def test_time_limits_truncate(env, cap, discount):
    agent = dqn()
    agent.fit(env, 3, verbose=0, nb_max_episode_steps=cap)
    assert stored(agent)["discount"] == [1, discount, 1]
    assert stored(agent)["next_observation"] == [[2], [3], [2]]


def test_repeated_actions_sum_rewards_and_infos():
    env, recorder = Counter(5), Recorder()
    dqn().fit(env, 2, action_repetition=3, callbacks=[recorder], verbose=0)
    assert [(logs["reward"], logs["info"]) for logs in recorder.steps] == [(3, {"coins": 6}), (2, {"coins": 4})]
    assert len(env.actions) == 5


def test_start_steps_are_neither_stored_nor_counted():
    agent, env = dqn(), Counter(9)
    agent.fit(env, 60, verbose=0, nb_max_episode_steps=1, nb_max_start_steps=3, start_step_policy=lambda _: "wait")
    firsts = np.ravel(stored(agent)["observation"])
    assert set(firsts) == {1, 2, 3}
    assert env.actions.count("wait") == sum(firsts - 1) == len(env.actions) - 60


def test_processor_changes_what_each_side_gets():
    class Scaling(Processor):
        def process_observation(self, observation):
            observation *= 10
            return observation

        def process_reward(self, reward):
            return -reward

        def process_action(self, action):
            action *= 2
            return action

        def process_step(self, observation, reward, done, info):
            return super().process_step(observation, reward, observation[0] == 3, info)

    agent, env = ddpg(processor=Scaling()), Counter(9)
    assert agent.fit(env, 2, verbose=0).history["episode_reward"] == [-2]
    steps = stored(agent)
    assert (steps["observation"], steps["action"], steps["discount"]) == ([[10], [20]], [[50], [100]], [1, 0])
    assert np.ravel(env.actions).tolist() == [100, 200]


def test_pixels_are_stored_as_bytes_and_scaled_by_the_processor_alone():
    class Pixels(Processor):
        metrics_names, metrics = ["seven"], [7]

        def process_observation(self, observation):
            return np.full((3, 3), 100 * observation[0], np.uint8)

        def process_state_batch(self, batch):
            assert batch.dtype == np.uint8 and batch.shape[1:] == (2, 3, 3)
            return batch[:, :, 0, 0] / 100

    agent, recorder = dqn(linear([[0, 0], [1, 5]], (2,)), window=2, processor=Pixels(), nb_steps_warmup=0), Recorder()
    agent.fit(Counter(1), 2, callbacks=[recorder], verbose=0)
    assert recorder.steps[1]["metrics"] == [(5 - 1) ** 2 / 2, 5, 7]
    assert agent.memory._steps.observation(np.arange(1)).leaves[0].dtype == np.uint8


@pytest.mark.parametrize("split", [lambda x: [x, 10 * x], lambda x: {"a": 10 * x, "b": x}])
def test_processor_may_feed_several_inputs(split):
    processor, inputs = Processor(), [keras.Input((1, 1), name=name) for name in "ba"]
    processor.process_state_batch = split
    model = keras.Model(inputs, keras.layers.Flatten()(keras.layers.Concatenate()(inputs)))
    assert dqn(model, processor=processor).compute_q_values([[2.0]]).tolist() == [2, 20]


def test_whole_number_observations_reach_an_embedding():
    class Cells(Processor):
        def process_observation(self, observation):
            return int(observation[0])

        def process_state_batch(self, batch):
            assert batch.dtype.kind == "i"
            return batch

    model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(3, 2), keras.layers.Flatten()])
    model.set_weights([np.array([[0, 0], [3, 1], [0, 0]])])
    recorder = Recorder()
    dqn(model, processor=Cells(), nb_steps_warmup=0).fit(Counter(1), 2, callbacks=[recorder], verbose=0)
    assert recorder.metric("loss")[1] == (3 - 1) ** 2 / 2


def test_forward_sees_the_window_that_backward_moves():
    class Echo(Policy):
        def select_action(self, q_values):
            return q_values.tolist()

    agent = dqn(linear([[1, 0], [0, 1]], (2, 1)), window=2, test_policy=Echo())
    assert agent.forward([1.0]) == [0, 1]
    assert agent.forward([2.0]) == [0, 2]
    agent.backward(0.0, terminal=False)
    assert agent.forward([3.0]) == [2, 3]
    agent.backward(0.0, terminal=True)
    assert agent.forward([4.0]) == [0, 4]


def test_test_renders_by_default_in_either_api():
    class Old(Counter):
        def render(self, mode):
            self.actions.append(mode)

    class New(NewTimeLimit):
        def render(self):
            self.actions.append("drawn")

    agent = dqn()
    for env, mark in ((Old(2), "human"), (New(2), "drawn")):
        agent.fit(env, 1, verbose=0)
        agent.test(env, verbose=0)
        assert env.actions == [1, 1, mark, 1, mark]

"""Small environments, models and callbacks whose every figure can be worked out by hand."""

import keras
import numpy as np

from kerasrl.compat.agents import DDPGAgent, DQNAgent
from kerasrl.compat.callbacks import Callback
from kerasrl.compat.memory import SequentialMemory
from kerasrl.compat.policy import GreedyQPolicy
from kerasrl.experience.batches import Horizon, gather

NEVER = 10**9


class Counter:
    """In the old API and without spaces. It shows 1, 2, 3, ... in one reused array, and pays 1 for each step."""

    def __init__(self, length=3):
        self.length, self.actions, self.count = length, [], np.zeros(1)

    def reset(self):
        self.count[0] = 1
        return self.count

    def step(self, action):
        self.actions.append(action)
        self.count += 1
        return self.count, 1.0, self.count[0] > self.length, {"coins": 2, "name": "counter"}


class Recorder(Callback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, step, logs=None):
        self.steps.append(logs)

    def metric(self, name):
        return [logs["metrics"][self.model.metrics_names.index(name)] for logs in self.steps]


def linear(kernel, shape=(1, 1)):
    kernel = np.array(kernel, np.float32)
    dense = keras.layers.Dense(kernel.shape[1], use_bias=False)
    model = keras.Sequential([keras.Input(shape), keras.layers.Flatten(), dense])
    model.set_weights([kernel])
    return model


def dqn(model=None, window=1, learning_rate=0.0, metrics=(), **options):
    """By default it never learns, and values the two actions at 1 and 2 times the newest observation."""
    model = model or linear([[0, 0]] * (window - 1) + [[1, 2]], (window, 1))
    defaults = {"memory": SequentialMemory(100, window_length=window), "policy": GreedyQPolicy()}
    agent = DQNAgent(model, nb_actions=2, **{**defaults, "nb_steps_warmup": NEVER, "batch_size": 4, **options})
    agent.compile(keras.optimizers.SGD(learning_rate), metrics)
    return agent


def ddpg_arguments(action_first=True):
    """The actor gives 5 times the observation. The critic gives 2 times the action plus 3 times the observation."""
    # Names that would mislead any guess at which input is which.
    action, state = keras.Input((1,), name="state"), keras.Input((1, 1), name="action")
    value = keras.layers.Dense(1, use_bias=False)(keras.layers.Concatenate()([action, keras.layers.Flatten()(state)]))
    critic = keras.Model([action, state] if action_first else [state, action], value)
    critic.set_weights([np.array([[2.0], [3.0]])])
    networks = {"actor": linear([[5]]), "critic": critic, "critic_action_input": action}
    return {"nb_actions": 1, **networks, "memory": SequentialMemory(100, window_length=1)}


def ddpg(optimizer="sgd", action_first=True, **options):
    agent = DDPGAgent(**ddpg_arguments(action_first), **options)
    agent.compile(optimizer)
    return agent


def stored(agent):
    """The memory's steps as lists, with each state flat."""
    batch = gather(agent.memory._steps, np.arange(agent.memory.nb_entries), Horizon(1.0, 1))
    return {key: (array.reshape(len(array), -1) if array.ndim > 1 else array).tolist() for key, array in batch.items()}

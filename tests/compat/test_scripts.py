"""Scripts in keras-rl's style, with only their imports changed."""

import importlib

import gymnasium
import keras
import numpy as np
import pytest

from kerasrl.compat.agents import DDPGAgent
from kerasrl.compat.agents.dqn import DQNAgent
from kerasrl.compat.memory import SequentialMemory
from kerasrl.compat.policy import BoltzmannQPolicy
from kerasrl.compat.random import OrnsteinUhlenbeckProcess


class OldPendulum:
    def __init__(self):
        self.env = gymnasium.make("Pendulum-v1")
        self.observation_space, self.action_space = self.env.observation_space, self.env.action_space

    def seed(self, seed):
        self.env.reset(seed=seed)

    def reset(self):
        return self.env.reset()[0]

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, info


@pytest.mark.slow
def test_dqn_script_learns_cartpole():
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)
    nb_actions = env.action_space.n

    model = keras.Sequential()
    model.add(keras.Input((1, 4)))
    model.add(keras.layers.Flatten())
    for _ in range(3):
        model.add(keras.layers.Dense(16))
        model.add(keras.layers.Activation("relu"))
    model.add(keras.layers.Dense(nb_actions))

    dqn = DQNAgent(
        model=model,
        nb_actions=nb_actions,
        memory=SequentialMemory(limit=50_000, window_length=1),
        nb_steps_warmup=10,
        target_model_update=1e-2,
        policy=BoltzmannQPolicy(),
    )
    dqn.compile(keras.optimizers.Adam(learning_rate=1e-3), metrics=["mae"])
    dqn.fit(env, nb_steps=4_000, verbose=2)

    # Random actions score about 22.
    assert np.mean(dqn.test(env, nb_episodes=10, visualize=False).history["episode_reward"]) > 150


@pytest.mark.filterwarnings("ignore:Do not pass an `input_shape`")
@pytest.mark.parametrize("package", ["keras", pytest.param("tensorflow.keras", marks=pytest.mark.tensorflow)])
@pytest.mark.slow
def test_ddpg_script_runs_on_an_old_environment(package, tmp_path, capsys):
    layers, models, optimizers = (importlib.import_module(f"{package}.{m}") for m in ("layers", "models", "optimizers"))
    env = OldPendulum()
    env.seed(0)
    nb_actions, state_shape = env.action_space.shape[0], (1,) + env.observation_space.shape

    actor = models.Sequential()
    actor.add(layers.Flatten(input_shape=state_shape))
    actor.add(layers.Dense(16, activation="relu"))
    actor.add(layers.Dense(nb_actions))
    actor.add(layers.Activation("linear"))

    action_input, observation_input = layers.Input(shape=(nb_actions,)), layers.Input(shape=state_shape)
    x = layers.Concatenate()([action_input, layers.Flatten()(observation_input)])
    x = layers.Dense(1)(layers.Dense(32, activation="relu")(x))
    critic = models.Model(inputs=[action_input, observation_input], outputs=x)
    before = actor.get_weights() + critic.get_weights()

    agent = DDPGAgent(
        nb_actions=nb_actions,
        actor=actor,
        critic=critic,
        critic_action_input=action_input,
        memory=SequentialMemory(limit=100_000, window_length=1),
        nb_steps_warmup_critic=100,
        nb_steps_warmup_actor=100,
        random_process=OrnsteinUhlenbeckProcess(size=nb_actions, theta=0.15, mu=0.0, sigma=0.3),
        gamma=0.99,
        target_model_update=1e-3,
    )
    agent.compile(optimizers.Adam(clipnorm=1.0), metrics=["mae"])
    history = agent.fit(env, 1000, verbose=1, nb_max_episode_steps=100).history
    agent.save_weights(tmp_path / "ddpg.h5f", overwrite=True)

    assert history["nb_episode_steps"] == [100] * 10
    assert "mae: " in capsys.readouterr().out
    for old, new in zip(before, actor.get_weights() + critic.get_weights()):
        assert np.isfinite(new).all() and (old != new).any()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ddpg_actor.h5f", "ddpg_critic.h5f"]
    assert agent.test(env, nb_episodes=2, visualize=False, nb_max_episode_steps=20).history["nb_steps"] == [20, 20]

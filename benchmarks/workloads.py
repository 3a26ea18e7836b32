"""The work that speed.py times: equal environments, networks, batches and update counts for each library.

Each `make_*` returns a function that does about the given number of steps and returns how many it did.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np

Runner = Callable[[int], int]


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env: str
    # The fewest steps in a run.
    steps: int
    num_envs: int = 1
    rollout_steps: int = 1
    batch_size: int = 256
    updates_per_step: float = 1.0
    units: int = 64
    # Whether kerasrl gets a user's own network. The peers keep their plainer defaults.
    custom: bool = False
    # Whether to time one `act` or `predict`, in place of training.
    acts: bool = False
    # Whether kerasrl and Rejax get CartPole as tensors, and compile it into their loops.
    compiled: bool = False

    @property
    def pixels(self) -> bool:
        return "ALE/" in self.env

    def make_env(self) -> gymnasium.Env:
        if not self.pixels:
            return gymnasium.make(self.env)
        env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(self.env, frameskip=1))
        return gymnasium.wrappers.FrameStackObservation(env, 4)


PPO = Workload("PPO", "CartPole-v1", 4096, num_envs=8, rollout_steps=1024)
A2C = Workload("A2C", "CartPole-v1", 2000, num_envs=8, rollout_steps=40)
DQN = Workload("DQN", "CartPole-v1", 512, rollout_steps=4, batch_size=64, updates_per_step=0.25)
SAC = Workload("SAC", "Pendulum-v1", 112, rollout_steps=8, units=256)
PONG = "ale_py:ALE/Pong-v5"

WORKLOADS = {
    "ppo": PPO,
    "a2c": A2C,
    "dqn": DQN,
    "dqn-grouped": replace(DQN, rollout_steps=64),
    "sac": SAC,
    "td3": replace(SAC, algorithm="TD3"),
    "act-ppo": replace(PPO, acts=True),
    "act-dqn": replace(DQN, acts=True),
    "ppo-custom": replace(PPO, custom=True),
    "a2c-custom": replace(A2C, custom=True),
    "dqn-custom": replace(DQN, custom=True),
    "dqn-compiled": replace(DQN, compiled=True),
    "ppo-compiled": replace(PPO, compiled=True),
    "ppo-64": replace(PPO, compiled=True, num_envs=64, rollout_steps=2048, batch_size=512),
    "ppo-1024": replace(PPO, compiled=True, num_envs=1024, rollout_steps=32_768, batch_size=8192, steps=32_768),
    "ppo-atari": replace(PPO, env=PONG, steps=1024),
    "dqn-atari": replace(DQN, env=PONG, steps=160, batch_size=32),
}


def make_kerasrl(work: Workload) -> Runner:
    import kerasrl

    options: dict[str, Any] = {"rollout_steps": work.rollout_steps, "seed": 0}
    # As for the peers.
    options |= {"normalize_observations": False, "normalize_rewards": False}
    if work.custom:
        roles = {"network": 2} if work.algorithm == "DQN" else {"actor": 2, "critic": 1}
        options |= {role: custom_network(width) for role, width in roles.items()}
    elif not work.pixels:
        options["hidden_units"] = (work.units, work.units)
    if work.algorithm == "PPO":
        options |= {"batch_size": work.batch_size, "update_epochs": 4}
    elif work.algorithm != "A2C":
        options |= {"batch_size": work.batch_size, "updates_per_step": work.updates_per_step}
        options |= {"warmup_steps": 96, "n_step": 1, "activation": "relu"}
    if work.algorithm == "DQN":
        options |= {"double": False, "dueling": False, "epsilon": 0.05, "target_update_period": 250}
    agent = getattr(kerasrl, work.algorithm)(**options)
    agent.compile()
    make_one = importlib.import_module("twins").CartPole if work.compiled else work.make_env
    envs = [work.make_env() for _ in range(work.num_envs)] if work.pixels else None

    def train(steps: int) -> int:
        # A peer makes its environments once. Loading eight Atari games for each run would swamp the timing.
        make = make_one if envs is None else map(KeepOpen, envs).__next__
        before = agent.steps
        agent.fit(lambda: make(), steps, epochs=1, num_envs=work.num_envs, verbose=0)
        return agent.steps - before

    if work.acts:
        train(1)
        return repeat(agent.act)
    return train


class KeepOpen(gymnasium.Wrapper):
    """Outlives a `fit`, and ignores its seeds, since seeding an Atari game reloads it."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset()

    def close(self) -> None:
        pass


def custom_network(width: int) -> Any:
    import keras

    class Gate(keras.Layer):
        def call(self, x: Any) -> Any:
            return x * keras.ops.sigmoid(x)

    layers = keras.layers
    return keras.Sequential(
        [layers.Dense(64), layers.LayerNormalization(), Gate(), layers.Dense(64, "tanh"), layers.Dense(width)]
    )


def make_peer(library: Any, work: Workload) -> Runner | None:
    """Stable-Baselines3 or SBX, which share their API. None where the library lacks the agent."""
    from stable_baselines3.common.vec_env import DummyVecEnv

    cls = getattr(library, work.algorithm, None)
    policy = "CnnPolicy" if work.pixels else "MlpPolicy"
    if (
        cls is None
        or work.num_envs > 8
        or policy not in cls.policy_aliases
        or (work.acts and library.__name__ == "sbx")
    ):
        return None
    options: dict[str, Any] = {} if work.pixels else {"policy_kwargs": {"net_arch": [work.units, work.units]}}
    if work.algorithm in ("PPO", "A2C"):
        options["n_steps"] = work.rollout_steps // work.num_envs
        options |= {"batch_size": work.batch_size, "n_epochs": 4} if work.algorithm == "PPO" else {}
    else:
        options |= {
            "batch_size": work.batch_size,
            "learning_starts": 96,
            "buffer_size": 20_000 if work.pixels else 100_000,
        }
        options |= {
            "train_freq": work.rollout_steps,
            "gradient_steps": round(work.rollout_steps * work.updates_per_step),
        }
    if work.algorithm == "DQN":
        options |= {"exploration_initial_eps": 0.05, "exploration_final_eps": 0.05, "target_update_interval": 1000}
        if work.pixels and library.__name__ == "sbx":
            # The width of its CNN's dense layer, which is 512 in the others.
            options["policy_kwargs"] = {"net_arch": [512]}
    model = cls(policy, DummyVecEnv([work.make_env] * work.num_envs), seed=0, **options)

    def train(steps: int) -> int:
        before = model.num_timesteps
        model.learn(steps, reset_num_timesteps=False)
        return model.num_timesteps - before

    return repeat(lambda observation: model.predict(observation, deterministic=True)) if work.acts else train


def make_rejax(work: Workload) -> Runner | None:
    """Rejax compiles a whole run of a fixed length, so this repeats one that takes it a good part of a second."""
    if not work.compiled:
        return None
    import jax
    import rejax

    options: dict[str, Any] = {"env": work.env, "learning_rate": 1e-3, "skip_initial_evaluation": True}
    if work.algorithm == "PPO":
        length, options["agent_kwargs"] = 65_536, {"activation": "tanh"}
        options |= {"num_envs": work.num_envs, "num_steps": work.rollout_steps // work.num_envs, "num_epochs": 4}
        options |= {"num_minibatches": work.rollout_steps // work.batch_size, "max_grad_norm": 0.5}
    else:
        # It updates after each step of all its environments, so four of them give an update every 4 steps.
        length, options["agent_kwargs"] = 4096, {"activation": "relu"}
        options |= {"num_envs": work.rollout_steps, "batch_size": work.batch_size, "buffer_size": 100_000}
        options |= {
            "fill_buffer": 96,
            "ddqn": False,
            "eps_start": 0.05,
            "target_update_freq": 1000,
            "max_grad_norm": 10,
        }
    algorithm = getattr(rejax, work.algorithm).create(total_timesteps=length, eval_freq=length, **options)
    run = jax.jit(algorithm.replace(eval_callback=lambda *_: ()).train)

    def train(steps: int) -> int:
        runs = max(round(steps / length), 1)
        for seed in range(runs):
            jax.block_until_ready(run(jax.random.PRNGKey(seed)))
        return runs * length

    return train


def make_limit(work: Workload) -> Runner | None:
    """The environment stepped alone or, for SAC and TD3, the matrix products of an update alone."""
    if work.acts or work.compiled:
        return None
    if work.units == 256:
        # Products of 256x256 hidden layers: 1 for a forward pass, 3 with all gradients, 2 with the input's.
        products = {"SAC": 1 + 2 + 2 * 3 + 3 + 2 * 2, "TD3": 1 + 2 + 2 * 3 + (3 + 2) / 2}[work.algorithm]
        a, b = np.ones((2, 256, 256), np.float32)
        return lambda steps: round(sum((a @ b) is not None for _ in range(round(steps * products))) / products)
    env = work.make_env()
    env.reset(seed=0)

    def step(steps: int) -> int:
        for index in range(steps):
            if any(env.step(index % 2)[2:4]):
                env.reset()
        return steps

    return step


def repeat(act: Callable[[np.ndarray], Any]) -> Runner:
    observation = np.zeros(4, np.float32)
    return lambda calls: len([act(observation) for _ in range(calls)])

"""What a search trains on and is judged on, and the traits that decide which candidates suit it."""

import contextlib
import functools
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import gymnasium
import keras
import numpy as np

from kerasrl._statistics import mean_and_interval
from kerasrl.agents.agent import Agent
from kerasrl.agents.ppo import PPO
from kerasrl.envs.environment import is_instance, layers, vector_size
from kerasrl.envs.games.versus import SelfPlay, Versus
from kerasrl.envs.global_seeds import own_global_randomness
from kerasrl.envs.leases import close_unleased
from kerasrl.envs.tensor_env import is_tensor_env
from kerasrl.envs.worker_group import maker_of
from kerasrl.experience.datasets import Dataset

_FEWEST_EPISODES, MOST_EPISODES = 3, 10_000
_TENSOR_EPISODES = 256
_PROBE_SECONDS = 0.5
# Steps are costly if the whole search could make fewer than this on one core.
_FEW_STEPS = 100_000
_LONG_EPISODE = 500


class _Enough(Exception):
    """Ends an evaluation early."""


@dataclass
class Source:
    """Logs, or a function that makes an environment.

    Attributes:
        takes_copies: Whether `num_envs` applies.
        episodes: How many to play, where they run side by side and so cannot be cut short without bias.
    """

    data: Dataset | Callable[[], object]
    max_episode_steps: int | None = None
    takes_copies: bool = False
    episodes: int | None = None
    is_self_play: bool = False

    @classmethod
    def of(cls, name: str, env: Any, max_episode_steps: int | None) -> "Source":
        if isinstance(env, Dataset):
            return cls(env)
        if is_tensor_env(env) or is_instance(env):
            if any(isinstance(layer, gymnasium.utils.EzPickle) for layer in layers(env)):
                raise ValueError(
                    f"`search` copies `{name}`, and a copy of this one would lose any edits. Pass its id, or a "
                    "function that makes it."
                )
            make: Callable[[], object] = functools.partial(pickle.loads, pickled(name, env))
        elif isinstance(env, str) or callable(env):
            make = maker_of(env, max_episode_steps)
            pickled(name, make)
        else:
            raise TypeError(
                f"Expected `{name}` to be a Gymnasium id, an environment, a function that makes one, or a "
                f"`kerasrl.Dataset`. Received: {env!r:.200}."
            )
        if is_tensor_env(first := make()):
            return cls(make, max_episode_steps, True, _TENSOR_EPISODES)
        if isinstance(first, Versus):
            return cls(make, max_episode_steps, not is_instance(first.game), None, isinstance(first.opponent, SelfPlay))
        size = vector_size(first)
        close_unleased([first] if is_instance(first) else [])
        return cls(make, max_episode_steps, not size, max(size, 10) if size else None)

    def returns(self, agent: Agent, seed: int, seconds: float, most: int) -> list[float]:
        """Those of the episodes from `seed` on, as many as fit the time. Logs give one estimate."""
        if isinstance(self.data, Dataset):
            return [agent.evaluate(self.data, verbose=0)["episode_return"]]
        player = _Returns(np.inf if self.episodes else seconds)
        self.play(agent, self.episodes or most, seed, player)
        return player.returns

    def score(self, agent: Agent, seed: int, seconds: float) -> dict[str, float]:
        if isinstance(self.data, Dataset):
            return agent.evaluate(self.data, verbose=0) | {"episodes": self.data.episodes}
        returns = self.returns(agent, seed, seconds, MOST_EPISODES)
        keys = ("episode_return", "episode_return_low", "episode_return_high")
        return dict(zip(keys, map(float, mean_and_interval(returns)))) | {"episodes": len(returns)}

    def play(self, agent: Agent, episodes: int, seed: int, callback: object, deterministic: bool = True) -> None:
        options: dict[str, Any] = {"max_episode_steps": self.max_episode_steps, "deterministic": deterministic}
        with own_global_randomness(seed), contextlib.suppress(_Enough):
            agent.evaluate(self.data, episodes, seed=seed, callbacks=[callback], verbose=0, **options)


@dataclass
class Task:
    """Candidates learn from `training` and are compared on `validation`. Only the winner meets `test`."""

    training: Source
    validation: Source
    test: Source

    @classmethod
    def of(cls, env: object, validation_env: object, max_episode_steps: int | None, seed: int) -> "Task":
        if isinstance(env, Dataset) and validation_env is None:
            env, validation_env = env.split(0.3, seed=seed)
        if max_episode_steps and isinstance(env, Dataset) and isinstance(validation_env, Dataset):
            raise ValueError("`max_episode_steps` applies to environments. Leave it out for a `Dataset`.")
        training = Source.of("env", env, max_episode_steps)
        if isinstance(validation_env, Dataset):
            return cls(training, *map(Source, validation_env.split(0.5, seed=seed)))
        judge = training if validation_env is None else Source.of("validation_env", validation_env, max_episode_steps)
        if judge.is_self_play:
            raise ValueError(
                "Scores against an agent's own copies cannot be compared. Pass a fixed opponent, as in "
                '`validation_env=kerasrl.envs.Versus(game, "random")`.'
            )
        return cls(training, judge, judge)

    def probe(self, seconds: float) -> tuple[set[str], float]:
        """The traits of `candidates.toml`, for a search of this length, and the seconds that a step takes."""
        if isinstance(logs := self.training.data, Dataset):
            return {"logs", *_action_traits(logs.action_space)}, 0.0
        agent, steps = PPO(seed=0), _Steps()
        self.training.play(agent, self.training.episodes or MOST_EPISODES, 0, steps, deterministic=False)
        if self.validation is self.training and steps.is_zero_sum():
            raise ValueError(
                "One player's gain is another's loss here, so the mean return cannot tell candidates apart. Pass "
                '`validation_env=kerasrl.envs.Versus(game, "random")`, or another fixed opponent.'
            )
        cost = steps.seconds / max(steps.count - 1, 1)
        traits = {"costly" if cost * _FEW_STEPS > seconds else "cheap", *_action_traits(agent.action_space)}
        longest = max(steps.lengths, default=_LONG_EPISODE)
        return traits | {
            trait for trait, least in (("sequential", 2), ("long", _LONG_EPISODE)) if longest >= least
        }, cost


def pickled(name: str, value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except (TypeError, pickle.PicklingError, NotImplementedError) as error:
        raise TypeError(
            f"`search` trains in other processes, and `{name}` cannot be sent there: {error}. Let a function make the "
            "environment and open its files and connections, and give each layer of your own a `get_config`."
        ) from error


def _action_traits(space: gymnasium.Space | None) -> set[str]:
    if isinstance(space, gymnasium.spaces.Box):
        return {"box"} if space.is_bounded() else set()
    return {"discrete"} if isinstance(space, gymnasium.spaces.Discrete) else set()


class _Returns(keras.callbacks.Callback):
    """The time runs from the first episode's end, since that one may have had to compile."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.returns: list[float] = []
        self._seconds, self._ends = seconds, np.inf

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self.returns.append(float(logs["episode_return"]))
        self._ends = min(self._ends, time.monotonic() + self._seconds)
        if len(self.returns) >= _FEWEST_EPISODES and time.monotonic() > self._ends:
            raise _Enough


class _Steps(keras.callbacks.Callback):
    """Times the steps after the first."""

    def __init__(self) -> None:
        super().__init__()
        self.count, self.seconds, self._began = 0, 0.0, np.inf
        self.lengths: list[int] = []
        self._players: list[list[float]] = []

    def on_env_step(self, step: int, logs: object = None) -> None:
        self._began = min(self._began, now := time.monotonic())
        self.count, self.seconds = self.count + 1, now - self._began
        if self.seconds > _PROBE_SECONDS:
            raise _Enough

    def on_episode_end(self, episode: int, logs: Any = None) -> None:
        self.lengths.append(logs["episode_length"])
        if len(returns := logs.get("player_returns", ())) > 1:
            self._players.append(list(returns.values()))

    def is_zero_sum(self) -> bool:
        return any(map(any, self._players)) and all(abs(sum(game)) <= 1e-6 * max(game) for game in self._players)

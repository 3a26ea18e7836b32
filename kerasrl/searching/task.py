"""What a search trains on and is judged on, and the traits that decide which candidates suit it."""

import contextlib
import functools
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import gymnasium
import keras
import numpy as np

from kerasrl._statistics import mean_and_interval
from kerasrl.acting.collector import Episode
from kerasrl.agents.agent import Agent
from kerasrl.envs.environment import is_instance, layers, vector_size
from kerasrl.envs.games.versus import SelfPlay, Versus
from kerasrl.envs.global_seeds import own_global_randomness
from kerasrl.envs.leases import close_unleased
from kerasrl.envs.tensor_env import is_tensor_env
from kerasrl.envs.worker_group import maker_of
from kerasrl.experience.datasets import Dataset
from kerasrl.fitting.parts import ALONE, Members
from kerasrl.fitting.scoring import EvaluateOptions, Scorer
from kerasrl.learning.clock import Clock

_FEWEST_EPISODES, MOST_EPISODES = 3, 10_000
_TENSOR_EPISODES = 256
_PROBE_SECONDS, _FEWEST_STEPS = 0.5, 3
# Steps are costly if the whole search could make fewer than this on one core.
_FEW_STEPS = 30_000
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
        options: dict[str, Any] = {"max_episode_steps": self.max_episode_steps, "callbacks": [player], "verbose": 0}
        with own_global_randomness(seed), contextlib.suppress(_Enough):
            agent.evaluate(self.data, self.episodes or most, seed=seed, **options)
        return player.returns

    def score(self, agent: Agent, seed: int, seconds: float) -> dict[str, float]:
        if isinstance(self.data, Dataset):
            return agent.evaluate(self.data, verbose=0) | {"episodes": self.data.episodes}
        returns = self.returns(agent, seed, seconds, MOST_EPISODES)
        keys = ("episode_return", "episode_return_low", "episode_return_high")
        return dict(zip(keys, map(float, mean_and_interval(returns)))) | {"episodes": len(returns)}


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

    def probe(self, seconds: float, arguments: Mapping[str, Any]) -> tuple[set[str], float]:
        """From random play: the traits of `candidates.toml` for a search so long, and the seconds that a step takes."""
        if isinstance(data := self.training.data, Dataset):
            return {"logs", *_action_traits(data.action_space)}, 0.0
        episodes, limit = self.training.episodes or MOST_EPISODES, self.training.max_episode_steps
        env: Any = data
        env = Versus(env().game, "random") if self.training.is_self_play else env
        options, steps, played = EvaluateOptions(env, episodes, max_episode_steps=limit), _Steps(), list[Episode]()
        with options.open((arguments.get("observation_space"), arguments.get("action_space"))) as pool:
            pool.choose_from = arguments.get("choose_from")
            scorer = Scorer(pool, Members({}, {ALONE: "random"}, Clock(0, dict)), options, {}, "this environment")
            with own_global_randomness(0), contextlib.suppress(_Enough):
                played.extend(scorer.play(0, [steps]))
        if self.validation is self.training and pool.versus is None and _is_zero_sum(played):
            raise ValueError(
                "One player's gain is another's loss here, so the mean return cannot tell candidates apart. Pass "
                '`validation_env=kerasrl.envs.Versus(game, "random")`, or another fixed opponent.'
            )
        cost, longest = steps.seconds(), max((episode.length for episode in played), default=_LONG_EPISODE)
        traits = {"costly" if cost * _FEW_STEPS > seconds else "cheap", *_action_traits(pool.spec.actions.space)}
        traits |= {trait for trait, least in (("sequential", 2), ("long", _LONG_EPISODE)) if longest >= least}
        return traits, cost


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


class _Steps:
    """A step hook that times the steps, and ends the probe."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def __call__(self, step: int, logs: object) -> None:
        self._times.append(time.monotonic())
        if len(self._times) > _FEWEST_STEPS and self._times[-1] - self._times[0] > _PROBE_SECONDS:
            raise _Enough

    def seconds(self) -> float:
        """Without the longest gap, in which something may have compiled."""
        return float(np.sort(np.diff(self._times))[:-1].mean())


def _is_zero_sum(played: Sequence[Episode]) -> bool:
    games = [list(episode.players.values()) for episode in played if episode.players]
    return any(map(any, games)) and all(abs(sum(game)) <= 1e-6 * max(game) for game in games)

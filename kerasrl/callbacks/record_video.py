"""Filming the policy as it learns."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsFloat

import gymnasium
import keras

from kerasrl import _checks
from kerasrl._types import Nest
from kerasrl.envs.games.roster import is_game
from kerasrl.envs.games.versus import Versus
from kerasrl.envs.global_seeds import own_global_randomness
from kerasrl.envs.make import is_instance


class RecordVideo(keras.callbacks.Callback):
    """Films one deterministic episode after every so many epochs, as `epoch-0001.mp4` and so on.

    Every film starts from the same seed, and none disturbs training. It needs the `video` extra.

    Example:

    ```python
    agent.fit("CartPole-v1", callbacks=[kerasrl.callbacks.RecordVideo("CartPole-v1", "videos", every=5)])
    ```

    Args:
        env: A Gymnasium id, or an environment or a game with `render_mode="rgb_array"`, or a function
            that makes one, or a `Versus` of such a game. Not the one that is training.
        folder: Where the films go.
        every: Epochs between films.
        max_episode_steps: The most steps in a film.
    """

    def __init__(self, env: Any, folder: str | os.PathLike[str], every: int = 1, max_episode_steps: int = 1000) -> None:
        super().__init__()
        _imageio("RecordVideo")
        self.env, self.folder = env, Path(folder)
        self._source = env.game if isinstance(env, Versus) else env
        self.every = _checks.count("every", every)
        self.max_episode_steps = _checks.count("max_episode_steps", max_episode_steps)

    def on_train_begin(self, logs: object = None) -> None:
        self._env = open_for_filming(self._source)
        self.folder.mkdir(parents=True, exist_ok=True)

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        if (epoch + 1) % self.every == 0:
            opponent = self.env.opponent if isinstance(self.env, Versus) else None
            film(self.model, self._env, self.folder / f"epoch-{epoch + 1:04d}.mp4", self.max_episode_steps, 0, opponent)

    def on_train_end(self, logs: object = None) -> None:
        if self._env is not self._source:
            self._env.close()


def open_for_filming(env: Any) -> Any:
    _imageio("Filming")
    if not is_instance(env):
        env = gymnasium.make(env, render_mode="rgb_array") if isinstance(env, str) else env()
    if (mode := getattr(env, "render_mode", None)) != "rgb_array":
        raise ValueError(f'Expected an environment with render_mode="rgb_array" to film. Received: {mode!r}.')
    return env


def film(model: keras.Model, env: Any, path: Path, max_steps: int | None, seed: int, opponent: object = None) -> None:
    """One deterministic episode."""
    rate = getattr(env, "metadata", {}).get("render_fps") or 30
    with _imageio("Filming").get_writer(path, fps=rate, macro_block_size=2) as writer, own_global_randomness(seed):
        filmed: object = (_FilmingGame if is_game(env) else _Filming)(env, writer.append_data)
        filmed = filmed if opponent is None else Versus(filmed, opponent)
        model.evaluate(filmed, 1, max_episode_steps=max_steps, seed=seed, verbose=0)


def _imageio(purpose: str) -> ModuleType:
    module = _checks.require("imageio.v2", "video", purpose)
    _checks.require("imageio_ffmpeg", "video", purpose)
    return module


class _Filming(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, add_frame: Callable[[object], None]) -> None:
        super().__init__(env)
        self._add_frame = add_frame

    def step(self, action: Nest) -> tuple[Nest, SupportsFloat, bool, bool, dict[str, object]]:
        result = self.env.step(action)
        self._add_frame(self.env.render())
        return result


class _FilmingGame:
    def __init__(self, env: Any, add_frame: Callable[[object], None]) -> None:
        self.env, self._add_frame = env, add_frame

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def step(self, action: Nest) -> object:
        result = self.env.step(action)
        # None only takes out a player who is done.
        if action is not None:
            self._add_frame(self.env.render())
        return result

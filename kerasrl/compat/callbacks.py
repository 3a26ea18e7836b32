"""keras-rl's `rl.callbacks`."""

import json
import os
import time
from typing import Any

import keras

from kerasrl import _checks
from kerasrl._types import Logs, Nest
from kerasrl.compat._lacking import lacking
from kerasrl.compat._means import Means
from kerasrl.saving import files

__all__ = ["Callback", "FileLogger", "ModelIntervalCheckpoint"]


class Callback(keras.callbacks.Callback):
    """Follows `fit` or `test`, both of which call `on_train_begin` and `on_train_end`.

    `self.model` is the agent, and `self.env` is the environment.
    """

    env: Any

    def on_episode_begin(self, episode: int, logs: Logs | None = None) -> None:
        pass

    def on_episode_end(self, episode: int, logs: Logs | None = None) -> None:
        """`logs` has `episode_reward` and `nb_steps`: in `test` the episode's, and in `fit` all so far.

        In `fit`, the episode's are `nb_episode_steps`.
        """

    def on_step_begin(self, step: int, logs: Logs | None = None) -> None:
        """`step` counts from 0 in each episode."""

    def on_step_end(self, step: int, logs: Logs | None = None) -> None:
        """`logs` has `action`, `observation`, `reward`, `episode`, `info` and, in `fit`, `metrics`."""

    def on_action_begin(self, action: Nest, logs: Logs | None = None) -> None:
        """Called for each `env.step`, so also for repeated actions and start steps."""

    def on_action_end(self, action: Nest, logs: Logs | None = None) -> None:
        pass


class FileLogger(Callback):
    """Writes a JSON object of lists, with an entry for each episode.

    The keys are the agent's `metrics_names` (means over the episode's updates, or NaN), those of
    `on_episode_end`, `episode` and `duration`.

    Args:
        filepath: The file, which is written whole each time.
        interval: Episodes between writes. It is always written at the end.
    """

    def __init__(self, filepath: str | os.PathLike[str], interval: int | None = None) -> None:
        super().__init__()
        self.filepath, self.interval = os.fspath(filepath), _checks.optional(_checks.count)("interval", interval)
        self.data: dict[str, list[float]] = {}

    def on_episode_begin(self, episode: int, logs: Logs | None = None) -> None:
        self._started, self._means = time.perf_counter(), Means()

    def on_step_end(self, step: int, logs: Logs | None = None) -> None:
        self._means.add(zip(self.model.metrics_names, (logs or {}).get("metrics", ())))

    def on_episode_end(self, episode: int, logs: Logs | None = None) -> None:
        row = {
            **self._means.read(),
            **(logs or {}),
            "episode": episode,
            "duration": time.perf_counter() - self._started,
        }
        for key, value in row.items():
            self.data.setdefault(key, []).append(value)
        if self.interval and episode % self.interval == 0:
            self.save_data()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self.save_data()

    def save_data(self) -> None:
        with files.writing(self.filepath) as path:
            path.write_text(json.dumps(self.data, default=float))


class ModelIntervalCheckpoint(Callback):
    """Calls the agent's `save_weights` every `interval` steps.

    Args:
        filepath: It may have fields for `step` and for the logs of `on_step_end`, as in "dqn_{step}.h5f".
        interval: Steps between saves. The count goes on from one `fit` to the next.
        verbose: 1 prints each path.
    """

    def __init__(self, filepath: str | os.PathLike[str], interval: int, verbose: int = 0) -> None:
        super().__init__()
        self.filepath, self.interval = os.fspath(filepath), _checks.count("interval", interval)
        self.verbose, self.total_steps = verbose, 0

    def on_step_end(self, step: int, logs: Logs | None = None) -> None:
        self.total_steps += 1
        if self.total_steps % self.interval == 0:
            path = self.filepath.format(step=self.total_steps, **(logs or {}))
            self.model.save_weights(path, overwrite=True)
            if self.verbose:
                print(f"Saved the weights of step {self.total_steps} to {path}")


__getattr__ = lacking(
    __name__,
    CallbackList="Pass a plain list as `callbacks`.",
    TestLogger="Pass `verbose=1` to `test`.",
    TrainEpisodeLogger="Pass `verbose=2` to `fit`, or subclass Callback to collect figures.",
    TrainIntervalLogger="Pass `verbose=1` and `log_interval` to `fit`.",
    Visualizer="Pass `visualize=True`.",
    WandbLogger="Subclass Callback, and log from `on_episode_end`.",
)

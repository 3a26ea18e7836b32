"""The callbacks behind `verbose` and `visualize`."""

import inspect

import numpy as np

from kerasrl._types import Logs, Nest
from kerasrl.compat._means import Means
from kerasrl.compat.callbacks import Callback
from kerasrl.fitting.progress import Progress


class IntervalPrinter(Callback):
    """Moves the bar, and prints a line of means every `interval` steps and after the last."""

    def __init__(self, progress: Progress, interval: int) -> None:
        super().__init__()
        self._progress, self._interval = progress, interval
        self._means, self._steps, self._printed = Means(), 0, 0

    def on_step_begin(self, step: int, logs: object = None) -> None:
        # Not in `on_step_end`, which comes before the end of an episode that belongs to this line.
        if self._steps % self._interval == 0:
            self._print()

    def on_step_end(self, step: int, logs: Logs | None = None) -> None:
        assert logs is not None
        self._means.add([("reward", logs["reward"]), *zip(self.model.metrics_names, logs["metrics"])])
        self._means.add((key, value) for key, value in logs["info"].items() if not np.ndim(value))
        self._steps += 1
        self._progress.advance(self._steps)

    def on_episode_end(self, episode: int, logs: Logs | None = None) -> None:
        assert logs is not None
        self._means.add([("episode_reward", logs["episode_reward"])])

    def on_train_end(self, logs: object = None) -> None:
        self._print()

    def _print(self) -> None:
        if self._steps > self._printed:
            self._progress.report({"nb_steps": self._steps, **self._means.read()})
            self._means, self._printed = Means(), self._steps


class EpisodePrinter(Callback):
    """Prints a line for each episode."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress, self._means = progress, Means()

    def on_step_end(self, step: int, logs: Logs | None = None) -> None:
        assert logs is not None
        self._means.add(zip(self.model.metrics_names, logs.get("metrics", ())))

    def on_episode_end(self, episode: int, logs: Logs | None = None) -> None:
        assert logs is not None
        self._progress.report({"episode": episode + 1, **logs, **self._means.read()})
        self._means = Means()


class Renderer(Callback):
    def on_train_begin(self, logs: object = None) -> None:
        if not hasattr(self.env, "render"):
            raise TypeError(f"{type(self.env).__name__} has no `render`. Add one, or pass `visualize=False`.")
        # Gymnasium takes the mode when the environment is made, and the old API in each call.
        self._options = {"mode": "human"} if "mode" in inspect.signature(self.env.render).parameters else {}

    def on_action_end(self, action: Nest, logs: object = None) -> None:
        self.env.render(**self._options)

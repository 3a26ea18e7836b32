"""Learning curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kerasrl import _checks


def plot_history(history: Any, keys: str | Sequence[str] | None = None, path: Any = None) -> Any:
    """Plots logs against steps, one panel for each key with its `val_` twin. It needs the `plot` extra.

    Args:
        history: What `fit` returned, its `.history`, or a `CSVLogger` file as read by pandas.
        keys: By default the return, or `reward_per_step` if no episode ended, and the loss.
        path: Also saves the figure there.

    Returns:
        The Matplotlib figure.
    """
    pyplot = _checks.require("matplotlib.pyplot", "plot", "plot_history")
    logs = getattr(history, "history", history)

    def measured(key: str) -> bool:
        return key in logs and bool(np.isfinite(np.asarray(logs[key], float)).any())

    if keys is None:
        keys = ["episode_return" if measured("episode_return") or measured("val_episode_return") else "reward_per_step"]
        keys.append("loss")
    keys = [keys] if isinstance(keys, str) else list(keys)
    if missing := [key for key in ("steps", *keys) if key not in logs]:
        raise ValueError(f"The history has no {missing}. It has: {', '.join(logs)}.")
    figure, panels = pyplot.subplots(1, len(keys), figsize=(5 * len(keys), 3.5), squeeze=False, layout="constrained")
    for key, panel in zip(keys, panels[0]):
        for name, label in ((key, "training"), (f"val_{key}", "validation")):
            if measured(name):
                panel.plot(logs["steps"], logs[name], marker=".", label=label)
        panel.set_xlabel("steps")
        # A user's key may hold dollar signs, which Matplotlib would read as mathematics.
        panel.set_title(key, parse_math=False)
        panel.grid(alpha=0.3)
        if len(panel.lines) > 1:
            panel.legend()
    if path is not None:
        figure.savefig(path)
    return figure

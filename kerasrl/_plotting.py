"""Learning curves."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kerasrl import _checks
from kerasrl._statistics import mean_and_interval

# A column of values for each log key.
Run = Mapping[str, Any]
_MOST_POINTS = 500


def plot_history(history: Any, keys: str | Sequence[str] | None = None, path: Any = None) -> Any:
    """Plots logs against steps, one panel for each key with its `val_` twins. It needs the `plot` extra.

    Args:
        history: One run: what `fit` returned, its `.history`, or a `CSVLogger` file as read by pandas. Or a list of
            runs, or a dict of such lists by label. A list is drawn as its mean with a 95% bootstrap interval, over
            the steps that all its runs cover.
        keys: By default the return, or `reward_per_step` if no episode ended, and the loss.
        path: Also saves the figure there.

    Returns:
        The Matplotlib figure.
    """
    pyplot = _checks.require("matplotlib.pyplot", "plot", "plot_history")
    groups = _groups(history)
    runs = [run for group in groups.values() for run in group]
    if keys is None:
        has_returns = any(_measured(run, name) for run in runs for name in _series(run, "episode_return"))
        keys = ["episode_return" if has_returns else "reward_per_step", "loss"]
    keys = [keys] if isinstance(keys, str) else list(keys)
    known = dict.fromkeys(name for run in runs for name in run)
    # One algorithm may lack another's key, but every run needs its steps.
    if missing := ["steps"] * any("steps" not in run for run in runs) + [key for key in keys if key not in known]:
        raise ValueError(f"The history has no {missing}. It has: {', '.join(known)}.")
    figure, panels = pyplot.subplots(1, len(keys), figsize=(5 * len(keys), 3.5), squeeze=False, layout="constrained")
    for key, panel in zip(keys, panels[0]):
        draw_curves(panel, groups, key)
    if path is not None:
        figure.savefig(path)
    return figure


def logs_of(history: Any) -> dict[str, np.ndarray]:
    """The numeric columns of one run."""
    run = getattr(history, "history", history)
    if not hasattr(run, "keys") or "steps" not in run:
        raise ValueError(f"Expected `history` to be what `fit` returned, or its logs. Received: {history!r:.100}.")
    columns = {key: np.asarray(run[key]) for key in run}
    steps = columns["steps"]
    return {
        key: each.astype(float)
        for key, each in columns.items()
        if each.dtype.kind in "biuf" and each.shape == steps.shape
    }


def draw_curves(panel: Any, groups: Mapping[str, list[Run]], key: str) -> None:
    for number, (label, runs) in enumerate(groups.items()):
        styles = itertools.cycle(["--", ":", "-."])
        for name, kind in _series(runs[0], key).items():
            if not all(_measured(run, name) for run in runs):
                continue
            look: dict[str, object] = {"label": f"{label}, {kind}" if label else kind}
            if len(groups) > 1:
                look |= {"color": f"C{number}", "linestyle": "-" if name == key else next(styles)}
            if len(runs) == 1:
                panel.plot(runs[0]["steps"], runs[0][name], marker=".", **look)
                continue
            steps, values = _on_common_steps(runs, name)
            mean, low, high = mean_and_interval(values)
            (line,) = panel.plot(steps, mean, marker="." if len(steps) == 1 else None, **look)
            panel.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    panel.set_xlabel("steps")
    # A user's key or label may hold dollar signs, which Matplotlib would read as mathematics.
    panel.set_title(key, parse_math=False)
    panel.grid(alpha=0.3)
    if len(panel.lines) > 1 or list(groups) != [""]:
        for text in panel.legend(panel.lines, [line.get_label() for line in panel.lines]).get_texts():
            text.set_parse_math(False)


def _groups(history: Any) -> dict[str, list[Run]]:
    def is_run(value: Any) -> bool:
        return hasattr(value, "history") or hasattr(value, "keys")

    def runs_of(value: Any) -> list[Run]:
        runs = [value] if is_run(value) else list(value)
        if not runs or not all(map(is_run, runs)):
            raise ValueError(f"Expected a history, or a list of them. Received: {value!r:.100}.")
        return [getattr(run, "history", run) for run in runs]

    if isinstance(history, Mapping) and any(is_run(v) or any(map(is_run, v)) for v in history.values()):
        return {str(label): runs_of(value) for label, value in history.items()}
    return {"": runs_of(history)}


def _series(run: Run, key: str) -> dict[str, str]:
    """The logs that go in a key's panel, and what the legend calls each."""
    named = [name.removeprefix("val_").removesuffix("_episode_length") for name in run if _is_set_length(name)]
    # A team's members have such keys too, and theirs have a twin in training.
    sets = {f"val_{name}_{key}": name for name in named if f"{name}_episode_length" not in run}
    return {key: "training", f"val_{key}": "validation", **sets}


def _is_set_length(name: str) -> bool:
    return name.startswith("val_") and name.endswith("_episode_length") and name != "val_episode_length"


def _measured(run: Run, key: str) -> bool:
    return key in run and bool(np.isfinite(np.asarray(run[key], float)).any())


def _on_common_steps(runs: Sequence[Run], key: str) -> tuple[np.ndarray, np.ndarray]:
    curves = [np.array([run["steps"], run[key]], float) for run in runs]
    curves = [curve[:, np.isfinite(curve[1])] for curve in curves]
    last = min(steps[-1] for steps, _ in curves)
    first = min(max(steps[0] for steps, _ in curves), last)
    common = np.unique(np.clip(np.concatenate([steps for steps, _ in curves]), first, last))
    if len(common) > _MOST_POINTS:
        common = np.linspace(first, last, _MOST_POINTS)
    return common, np.array([np.interp(common, *curve) for curve in curves])

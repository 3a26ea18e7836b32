"""Makes the stock callbacks that watch a log work with an agent's logs."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from keras.callbacks import Callback, EarlyStopping, ModelCheckpoint, ReduceLROnPlateau

from kerasrl.backend import private

_MAXIMIZED = ("episode_return", "reward_per_step")


def monitor_of(callback: Callback) -> str | None:
    """The log whose value decides what the callback does."""
    monitor = getattr(callback, "monitor", None)
    idle = isinstance(callback, ModelCheckpoint) and not callback.save_best_only
    return monitor if isinstance(monitor, str) and not idle else None


def check_monitors(callbacks: Sequence[Callback], keys: Collection[str], complete: bool) -> None:
    """Refuses monitors that no log will have. Until `keys` is `complete`, only `val_` ones can be judged."""
    # Learning-rate callbacks add their own logs, and so may any callback of the user's.
    extensible = any(not type(callback).__module__.startswith(("keras", "tqdm")) for callback in callbacks)
    extensible |= any(type(callback).__name__ == "LambdaCallback" for callback in callbacks)
    for callback in callbacks:
        monitor = monitor_of(callback)
        if monitor is None or monitor in keys or monitor.startswith("learning_rate"):
            continue
        ours = monitor.removeprefix("val_") in keys
        if ours or ((complete or monitor.startswith("val_")) and not extensible):
            hint = " Pass `validation_env` for the `val_` keys." if f"val_{_MAXIMIZED[0]}" not in keys else ""
            raise ValueError(
                f'{type(callback).__name__} monitors "{monitor}", which this run will not log. '
                f"Pass `monitor=` with one of: {', '.join(keys)}.{hint}"
            )


def choose_modes(callbacks: Sequence[Callback], metrics: Sequence[Any]) -> None:
    directions = {metric.name: private.metric_direction(metric) for metric in metrics}
    for callback in callbacks:
        if getattr(callback, "mode", None) != "auto" or not isinstance(getattr(callback, "monitor", None), str):
            continue
        name = callback.monitor.removeprefix("val_")
        if name in _MAXIMIZED:
            callback.mode = "max"
        elif name.endswith("loss") or name in directions or monitor_of(callback) is None:
            callback.mode = directions.get(name, "min")
        elif _is_stock(callback):
            raise ValueError(
                f'{type(callback).__name__} cannot tell whether more "{callback.monitor}" is better. '
                'Pass `mode="max"` or `mode="min"`.'
            )


def prime(callbacks: Sequence[Callback]) -> None:
    """Lets `ModelCheckpoint` judge from the first batch on, and never take NaN for its best."""
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.save_best_only:
            maximizes = callback.mode == "max"
            callback.monitor_op = np.greater if maximizes else np.less
            if callback.best is None:
                callback.best = -math.inf if maximizes else math.inf


def end_epoch(callback: Callback, epoch: int, logs: dict[str, Any], stale: Collection[str]) -> None:
    """`on_epoch_end`, where a figure that this epoch did not measure neither wins nor uses up patience."""
    monitor = monitor_of(callback)
    if monitor is None or not _is_stock(callback):
        callback.on_epoch_end(epoch, logs)
    elif monitor not in logs:
        raise ValueError(f'{type(callback).__name__} monitors "{monitor}", but the logs are: {", ".join(logs)}.')
    elif monitor not in stale:
        callback.on_epoch_end(epoch, logs)
    elif isinstance(callback, ReduceLROnPlateau):
        # It must run all the same, because it logs the learning rate.
        kept = callback.best, callback.wait, callback.cooldown_counter
        callback.wait = -math.inf
        callback.on_epoch_end(epoch, logs)
        callback.best, callback.wait, callback.cooldown_counter = kept


def remember(callbacks: Sequence[Callback]) -> dict[str, dict[str, Any]]:
    """What each callback would forget in a restart, as JSON."""
    return {
        key: {name: float(value) for name in _REMEMBERED if (value := getattr(callback, name, None)) is not None}
        for key, callback in by_key(callbacks).items()
    }


def recall(callbacks: Sequence[Callback], remembered: dict[str, dict[str, Any]]) -> None:
    for key, callback in by_key(callbacks).items():
        for name, value in remembered.get(key, {}).items():
            setattr(callback, name, value if name == "best" else int(value))


def by_key(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """The stock monitoring callbacks, under names that the same script gives them again."""
    found: dict[str, Callback] = {}
    for callback in callbacks:
        if _is_stock(callback) and monitor_of(callback):
            key = f"{type(callback).__name__}:{callback.monitor}:{callback.mode}"
            while key in found:
                key += "+"
            found[key] = callback
    return found


_REMEMBERED = ("best", "wait", "best_epoch", "cooldown_counter")


def _is_stock(callback: Callback) -> bool:
    return isinstance(callback, EarlyStopping | ModelCheckpoint | ReduceLROnPlateau)

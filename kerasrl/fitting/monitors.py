"""Makes the stock callbacks that watch a log work with an agent's logs."""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence

import keras
import numpy as np
from keras.callbacks import (
    Callback,
    CSVLogger,
    EarlyStopping,
    History,
    LearningRateScheduler,
    ModelCheckpoint,
    ReduceLROnPlateau,
)

from kerasrl.backend import private
from kerasrl.backend.newer import OrbaxCheckpoint
from kerasrl.callbacks import RecordVideo, StopAt, TensorBoard
from kerasrl.fitting.averages import SwapAverages
from kerasrl.fitting.logs import Measured
from kerasrl.learning.optimizer_parts import leaves
from kerasrl.learning.rates import is_assignable

_MAXIMIZED = ("episode_return", "reward_per_step", "win_rate")
_MINIMIZED = ("loss", "loss_rate")
_REMEMBERED = {
    "best": float,
    "latest": float,
    "wait": int,
    "best_epoch": int,
    "stopped_epoch": int,
    "cooldown_counter": int,
}
_SET_RATES = (LearningRateScheduler, ReduceLROnPlateau)
_CHECKPOINTS = (ModelCheckpoint, OrbaxCheckpoint)
# These fix their columns, fill in a file's name or watch a log, so they get every key, with NaN for no value.
_NEED_ALL_KEYS = (History, CSVLogger, EarlyStopping, ReduceLROnPlateau, StopAt, *_CHECKPOINTS)
# The hooks that are known to add no log, other than a learning rate.
_ADD_NO_LOGS = {
    getattr(cls, "on_epoch_end", Callback.on_epoch_end)
    for cls in (*vars(keras.callbacks).values(), RecordVideo, StopAt, TensorBoard, SwapAverages)
}


def monitor_of(callback: Callback) -> str | None:
    """The log whose value decides what the callback does."""
    monitor = getattr(callback, "monitor", None)
    return monitor if isinstance(monitor, str) and getattr(callback, "save_best_only", True) else None


def check_monitors(callbacks: Sequence[Callback], keys: Collection[str], complete: bool) -> None:
    """Refuses monitors that no log will have. Until `keys` is `complete`, only `val_` ones can be judged."""
    extensible = any(getattr(callback.on_epoch_end, "__func__", None) not in _ADD_NO_LOGS for callback in callbacks)
    for callback in callbacks:
        monitor = monitor_of(callback)
        if monitor is None or monitor in keys or monitor.startswith("learning_rate"):
            continue
        ours = monitor.removeprefix("val_") in keys
        if ours or ((complete or monitor.startswith("val_")) and not extensible):
            hint = " Pass `validation_env` for the `val_` keys." if _lacks_validation(keys) else ""
            message = (
                f'{type(callback).__name__} monitors "{monitor}", which this run will not log. '
                f"Pass `monitor=` with one of: {', '.join(keys)}.{hint}"
            )
            if _is_stock(callback) or isinstance(callback, StopAt):
                raise ValueError(message)
            # Another's callback may have a monitor that it never reads.
            warnings.warn(message, stacklevel=2)


def check_names(callbacks: Sequence[Callback], keys: Collection[str]) -> None:
    """Refuses a log of the user's under a name that one of these callbacks has a figure of its own for."""
    for callback in callbacks:
        taken = ["epoch"] if isinstance(callback, CSVLogger | ModelCheckpoint) else []
        if isinstance(callback, ModelCheckpoint) and callback.save_freq != "epoch":
            taken.append("batch")
        if isinstance(callback, (*_SET_RATES, keras.callbacks.TensorBoard)):
            several = getattr(callback.model.optimizer, "optimizers", ())
            taken += [f"learning_rate_{optimizer.name}" for optimizer in several] or ["learning_rate"]
        if clashes := [key for key in taken if key in keys]:
            raise ValueError(
                f'{type(callback).__name__} has a "{clashes[0]}" of its own. Rename your log of that name, in '
                "`info_keys` or `train_step`."
            )


def check_rates(callbacks: Sequence[Callback]) -> None:
    """Keras would refuse only when the callback first sets a rate, which may be hours into the run."""
    for callback in callbacks:
        if isinstance(callback, _SET_RATES) and not all(map(is_assignable, leaves(callback.model.optimizer))):
            raise TypeError(
                f"{type(callback).__name__} cannot set a learning rate that follows a schedule of updates. Give the "
                "optimizer a number, or wrap the schedule in `kerasrl.BySteps`."
            )


def choose_modes(
    callbacks: Sequence[Callback], metrics: Mapping[str, keras.Metric], info_logs: Collection[str] = ()
) -> None:
    """`info_logs` have names that the environment chose, so their endings say nothing."""
    directions = {name: private.metric_direction(metric) for name, metric in metrics.items()}
    for callback in callbacks:
        if getattr(callback, "mode", None) != "auto" or not isinstance(getattr(callback, "monitor", None), str):
            continue
        monitor = callback.monitor
        name = monitor if monitor in directions else monitor.removeprefix("val_")
        # The name of a validation set or of a member may come first.
        mode = "max" if name.endswith(_MAXIMIZED) else "min" if name.endswith(_MINIMIZED) else None
        is_unclear = mode is not None and monitor in info_logs and name not in ("win_rate", "loss_rate")
        if monitor_of(callback) is None:
            callback.mode = mode or "min"
        elif name in directions or (mode and not is_unclear):
            callback.mode = "max" if mode == "max" else directions.get(name, mode)
        elif _is_stock(callback) or (is_unclear and isinstance(callback, StopAt)):
            raise ValueError(
                f'{type(callback).__name__} cannot tell whether more "{monitor}" is better. '
                'Pass `mode="max"` or `mode="min"`.'
            )


def prime(callbacks: Sequence[Callback]) -> None:
    """Lets `ModelCheckpoint` judge from the first batch on, and never take NaN for its best."""
    for callback in callbacks:
        if isinstance(callback, _CHECKPOINTS) and callback.save_best_only:
            maximizes = callback.mode == "max"
            callback.monitor_op = np.greater if maximizes else np.less
            if callback.best is None:
                callback.best = -math.inf if maximizes else math.inf


def end_epoch(
    callback: Callback, epoch: int, logs: dict[str, float], stale: Collection[str], unmeasured: Collection[str]
) -> None:
    """`on_epoch_end`. What the callback does to its logs reaches `logs`, and so the callbacks after it.

    Args:
        stale: The keys that this epoch did not measure.
        unmeasured: Those that no epoch has. Pruners take a NaN for a failure, so these are left out.
    """
    if isinstance(callback, _NEED_ALL_KEYS):
        _end_epoch_with_all_keys(callback, epoch, logs, stale)
        return
    hidden = {key for key in unmeasured if key in logs and logs[key] != logs[key]}
    shown = Measured(logs, hidden)
    callback.on_epoch_end(epoch, shown)
    for key in logs.keys() - shown.keys() - hidden:
        del logs[key]
    logs.update(shown)


def _end_epoch_with_all_keys(callback: Callback, epoch: int, logs: dict[str, float], stale: Collection[str]) -> None:
    """A figure that this epoch did not measure neither wins nor uses up patience."""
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


def remember(callbacks: Sequence[Callback]) -> dict[str, dict[str, float]]:
    """What each callback would forget in a restart, as JSON."""
    return {
        key: {name: float(value) for name in _REMEMBERED if (value := getattr(callback, name, None)) is not None}
        for key, callback in by_key(callbacks).items()
    }


def recall(callbacks: Sequence[Callback], remembered: Mapping[str, Mapping[str, float]]) -> None:
    for key, callback in by_key(callbacks).items():
        for name, value in remembered.get(key, {}).items():
            setattr(callback, name, _REMEMBERED[name](value))


def have_stopped(callbacks: Sequence[Callback]) -> bool:
    """After `recall`: whether the run had ended, by the target and the patience that the callbacks have now."""
    return any(
        (isinstance(callback, StopAt) and callback.is_reached)
        or (isinstance(callback, EarlyStopping) and callback.stopped_epoch > 0 and callback.wait >= callback.patience)
        for callback in callbacks
    )


def by_key(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """`StopAt` and the stock monitoring callbacks, under names that the same script gives them again."""
    found: dict[str, Callback] = {}
    for callback in callbacks:
        if (_is_stock(callback) or isinstance(callback, StopAt)) and monitor_of(callback):
            key = f"{type(callback).__name__}:{callback.monitor}:{callback.mode}"
            while key in found:
                key += "+"
            found[key] = callback
    return found


def _is_stock(callback: Callback) -> bool:
    return isinstance(callback, (EarlyStopping, ReduceLROnPlateau, *_CHECKPOINTS))


def _lacks_validation(keys: Collection[str]) -> bool:
    return _MAXIMIZED[0] in keys and not any(key.startswith("val_") for key in keys)

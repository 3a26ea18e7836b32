"""The training loop: epochs of cycles, with Keras's callbacks around them."""

import contextlib
import math
import warnings
from collections.abc import Mapping

import keras
from keras.callbacks import BackupAndRestore, Callback, History, TerminateOnNaN

from kerasrl.fitting import backup, monitors, tuners
from kerasrl.fitting.budget import Budget, Timer
from kerasrl.fitting.diagnosis import Diagnosis
from kerasrl.fitting.evaluation import Validation
from kerasrl.fitting.hooks import Hooks
from kerasrl.fitting.interrupts import Interrupts
from kerasrl.fitting.logs import EpochLogs
from kerasrl.fitting.loops import Listeners, Loop
from kerasrl.fitting.parts import Parts, metrics_of
from kerasrl.fitting.progress import Progress
from kerasrl.fitting.zero_sum import ZeroSumWatch
from kerasrl.saving.checkpoint import RunFiles


class Epochs:
    """One call of `fit` or `imitate`."""

    def __init__(
        self,
        model: keras.Model,
        members: Mapping[str, Parts],
        loop: Loop,
        validation: Validation,
        hooks: Hooks,
        logs: EpochLogs,
        checkpoints: RunFiles,
        task: str = "fit",
    ) -> None:
        self._model, self._members, self._loop, self._validation = model, members, loop, validation
        self._learners = [parts.learner for parts in members.values()]
        self._hooks, self._logs, self._checkpoints = hooks, logs, checkpoints
        self._position = backup.Position(hooks.callbacks, task)
        self._interrupts = Interrupts()
        self._worst_scores = tuners.worst_scores(hooks.callbacks)
        self._zero_sum = ZeroSumWatch(members, has_opponent="win_rate" in loop.keys)
        self._diagnosis = Diagnosis(members, validation)
        self._spent, self._diverged = 0, False
        self._is_timed = self._is_late = self._knows_epochs = False

    def check_monitors(self, complete: bool) -> None:
        """`complete` says whether the keys of `train_step` are known."""
        callbacks, metrics = self._hooks.callbacks, metrics_of(self._members)
        self._logs.require_distinct(metrics)
        monitors.check_names(callbacks, self._logs.values)
        monitors.check_rates(callbacks)
        monitors.check_monitors(callbacks, self._logs.values, complete)
        monitors.choose_modes(callbacks, metrics, self._logs.info_logs())
        # Until they are, a monitor may name one that has yet to appear.
        for monitor in () if complete else map(monitors.monitor_of, callbacks):
            if monitor and monitor.endswith("loss"):
                self._logs.values.setdefault(monitor, math.nan)

    def run(self, budget: Budget, initial_epoch: int, verbose: int | str) -> None:
        position = self._position
        position.epoch, position.spent = initial_epoch, budget.spent_after(initial_epoch)
        position.seconds = budget.seconds_after(initial_epoch)
        tuners.check_hyperband(self._hooks.callbacks, budget)
        with contextlib.ExitStack() as stack:
            stack.callback(self._hooks.undo_swaps)
            stack.callback(setattr, self._checkpoints, "position", None)
            self._begin()
            for learner in self._learners:
                if learner.optimizers is not None:
                    # A run that begins averages its own weights, and not those from before an edit.
                    learner.optimizers.follow_weights(restart=not (position.epoch or position.spent))
            self._spent, resumed = position.spent, budget.resumed(position.epoch, position.spent, position.seconds)
            self._timer = Timer(budget, position.seconds)
            self._is_timed, self._is_late = budget.seconds < math.inf, position.seconds >= budget.seconds
            self._knows_epochs = not (self._is_timed and budget.steps_per_epoch)
            stack.enter_context(self._interrupts)
            progress = Progress(verbose, budget.steps, self._spent, seconds=budget.seconds, passed=position.seconds)
            stack.callback(progress.close)
            logs: dict[str, float] = {}
            epochs = budget.epochs + resumed.earlier
            for epoch in range(position.epoch, epochs):
                if self._model.stop_training or self._is_late or budget.is_used_up(self._spent, self._loop.size):
                    break
                self._timer.start_epoch(epochs - epoch)
                self._model.reset_metrics()
                self._hooks.each("on_epoch_begin", epoch, {})
                with contextlib.ExitStack() as training:
                    for learner in self._learners:
                        training.enter_context(learner.training())
                    was_cut = self._run_cycles(resumed.spent_after(epoch + 1), progress)
                # With epochs of so many steps, the time cuts only the last one short.
                self._is_late = self._timer.is_up() or (was_cut and budget.steps_per_epoch is not None)
                logs = self._end_epoch(epoch, epochs, progress)
                self._is_late |= self._timer.is_up()
            self._loop.close()
            for learner in self._learners:
                learner.finish()
            for callback in self._hooks.callbacks:
                if not isinstance(callback, BackupAndRestore):
                    callback.on_train_end(logs)
                # The backup is the way back from a divergence.
                elif not self._diverged:
                    backup.end(callback, logs)
            for finding in self._diagnosis.findings(self._hooks.callbacks):
                progress.write(finding)

    def _begin(self) -> None:
        checkpoints, hooks = self._checkpoints, self._hooks
        self._model.stop_training = False
        monitors.prime(hooks.callbacks)
        restored = None
        for callback in hooks.callbacks:
            checkpoints.loaded_position = None
            callback.on_train_begin({})
            if isinstance(callback, BackupAndRestore):
                restored = checkpoints.loaded_position
        if restored is not None:
            self._position.resume(restored, checkpoints.locate)
            self._model.stop_training |= monitors.have_stopped(hooks.callbacks)
        checkpoints.position, checkpoints.loaded_position = self._position, None
        watched = bool(hooks.watching("on_train_batch_begin", "on_batch_begin", "on_train_batch_end", "on_batch_end"))
        listeners = Listeners(hooks.extra("on_env_step"), hooks.extra("on_episode_end"), self._logs.info_keys, watched)
        self._loop.begin(listeners, restored is not None)

    def _run_cycles(self, goal: int, progress: Progress) -> bool:
        """At least one, and then until `goal` steps are spent. Returns whether the epoch's time ran out first."""
        logs = self._logs
        starters = self._hooks.watching("on_train_batch_begin", "on_batch_begin")
        enders = self._hooks.watching("on_train_batch_end", "on_batch_end")
        has_listeners = starters or enders or self._hooks.extra("on_env_step") or self._hooks.extra("on_episode_end")
        logs.start_epoch()
        batch, is_last = 0, False
        while batch == 0 or (self._spent < goal and not is_last and not self._model.stop_training):
            is_last = self._timer.start_cycle()
            for callback in starters:
                callback.on_train_batch_begin(batch, {})
            for learner in self._learners:
                if has_listeners:
                    learner.follow_edits()
                learner.call_rate_functions()
            cycle = self._loop.cycle(self._interrupts, 1 if is_last else goal - self._spent)
            logs.add_cycle(cycle)
            self._zero_sum.add(cycle.episodes)
            self._diagnosis.add_cycle(cycle)
            self._spent += cycle.steps
            for name, report in cycle.reports.items():
                if report.diverged:
                    self._stop_diverged(name)
            if progress.advance(self._spent, self._timer.seconds()):
                progress.show(logs.read())
            if enders:
                self._end_batch(enders, batch, logs.read())
            batch += 1
            self._timer.end_cycle()
        return is_last

    def _end_batch(self, callbacks: list[Callback], batch: int, values: dict[str, float]) -> None:
        for callback in self._unharmed(callbacks):
            # Before the first update the loss is NaN because it does not exist.
            if not (isinstance(callback, TerminateOnNaN) and "loss" not in self._logs.fresh):
                callback.on_train_batch_end(batch, values)

    def _end_epoch(self, epoch: int, epochs: int, progress: Progress) -> dict[str, float]:
        logs, validation = self._logs, self._validation
        # A tuner's trial that ended before its first validation would have no score.
        last = epoch + 1 == epochs or self._model.stop_training or self._is_late
        owed = last and any(key.startswith("val_") for key in self._worst_scores.keys() & logs.unmeasured())
        if validation.measures and (validation.is_due(epoch) or owed) and not self._diverged:
            logs.add_validation(validation.run(self._hooks))
        values = logs.read()
        stale, unmeasured = logs.values.keys() - logs.fresh, logs.unmeasured()
        self._diagnosis.end_epoch(values, stale)
        self._position.epoch, self._position.spent = epoch + 1, self._spent
        self._position.seconds = self._timer.seconds() if self._is_timed else 0.0
        progress.report_epoch(epoch, epochs if self._knows_epochs else None, values, logs.info_keys)
        self._zero_sum.check([*map(monitors.monitor_of, self._hooks.callbacks), *self._worst_scores], values)
        for callback in self._unharmed(self._hooks.callbacks):
            if isinstance(callback, BackupAndRestore):
                self._hooks.undo_swaps()
            worst = {key: score for key, score in self._worst_scores.items() if key in unmeasured}
            shown = values | worst if worst and isinstance(callback, History) else values
            monitors.end_epoch(callback, epoch, shown, stale, unmeasured)
        self._hooks.undo_swaps()
        return values

    def _stop_diverged(self, name: str) -> None:
        parts = self._members[name]
        message = (f'In the member "{name}": ' if name else "") + parts.scaling.explain_divergence(parts.clock.steps)
        if not any(isinstance(callback, TerminateOnNaN) for callback in self._hooks.callbacks):
            raise FloatingPointError(message)
        warnings.warn(message, stacklevel=6)
        self._diverged = self._model.stop_training = True

    def _unharmed(self, callbacks: list[Callback]) -> list[Callback]:
        """After a divergence, all but the callbacks that would save the agent."""
        return [c for c in callbacks if not isinstance(c, backup.SAVERS)] if self._diverged else callbacks

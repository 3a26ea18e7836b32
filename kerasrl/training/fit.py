"""The training loop."""

import contextlib
import math
import warnings
from dataclasses import dataclass
from typing import Any

import keras
from keras.callbacks import BackupAndRestore, History, TerminateOnNaN

from kerasrl import _checks
from kerasrl.envs.make import is_instance
from kerasrl.envs.open import open_pool
from kerasrl.envs.pool import Pool
from kerasrl.training import backup, diagnosis, evaluation, monitors
from kerasrl.training.budget import Budget, check_budget
from kerasrl.training.cycles import Cycles, OfflineCycles
from kerasrl.training.hooks import Hooks, as_list
from kerasrl.training.interrupts import Interrupts
from kerasrl.training.logs import Logs, check_info_keys
from kerasrl.training.progress import Progress, check_verbose
from kerasrl.training.unrolls import UnrollCycles


@dataclass
class Validation:
    pool: Pool
    episodes: int
    # Every so many epochs, or after the listed ones, counted from 1.
    freq: int | tuple[int, ...]

    def is_due(self, epoch: int) -> bool:
        return (epoch + 1) % self.freq == 0 if isinstance(self.freq, int) else epoch + 1 in self.freq


def fit(
    agent: keras.Model,
    env: Any,
    *,
    steps: int | None,
    epochs: int | None,
    steps_per_epoch: int | None,
    num_envs: int | None,
    workers: int,
    max_episode_steps: int | None,
    validation_env: Any,
    validation_episodes: int,
    validation_freq: Any,
    info_keys: Any,
    callbacks: Any,
    initial_epoch: int,
    verbose: Any,
) -> History:
    if not agent.compiled:
        raise ValueError("Call `agent.compile()` before `fit`. With no arguments it takes the agent's tuned optimizer.")
    steps, epochs, steps_per_epoch = check_budget(steps, epochs, steps_per_epoch)
    info_keys = check_info_keys(info_keys)
    num_envs = _checks.optional(_checks.count)("num_envs", num_envs)
    workers, verbose = _checks.integer(0)("workers", workers), check_verbose("verbose", verbose)
    max_steps = _checks.optional(_checks.count)("max_episode_steps", max_episode_steps)
    initial_epoch = _checks.integer(0)("initial_epoch", initial_epoch)
    episodes = _checks.count("validation_episodes", validation_episodes)
    check_freq = _checks.counts if isinstance(validation_freq, list | tuple) else _checks.count
    freq = check_freq("validation_freq", validation_freq)
    if is_instance(env) and getattr(env, "unwrapped", env) is getattr(validation_env, "unwrapped", validation_env):
        raise ValueError(
            "`validation_env` is the training environment itself, so validation would break into training's "
            "episodes. Pass a second one, or a function that makes one."
        )

    with contextlib.ExitStack() as stack:
        cycles: Cycles | OfflineCycles
        if env is None:
            cycles = OfflineCycles(agent, Budget.plan(steps, epochs, steps_per_epoch, 1).spent_after(1))
        else:
            options = {"num_envs": num_envs, "default_num_envs": agent._DEFAULT_NUM_ENVS, "workers": workers}
            pool = stack.enter_context(open_pool(env, agent._spaces(), max_steps=max_steps, **options))
            agent._meet(pool.interface, "this environment")
            cycles = (UnrollCycles if agent._UNROLLS else Cycles)(agent, pool)
        stack.callback(cycles.close)
        validation = None
        if validation_env is not None:
            pool = stack.enter_context(open_pool(validation_env, agent._spaces(), max_steps=max_steps))
            agent._meet(pool.interface, "`validation_env`")
            validation = Validation(pool, episodes, freq)
        budget = Budget.plan(steps, epochs, steps_per_epoch, cycles.size)
        params = {"verbose": verbose, "epochs": budget.epochs, "steps": math.ceil(budget.spent_after(1) / cycles.size)}
        hooks = Hooks(agent, stack.enter_context(backup.prepared(agent, as_list(callbacks))), params, history=True)
        _Run(agent, cycles, validation, budget, hooks, info_keys).run(initial_epoch, verbose, stack)
    return agent.history


class _Run:
    def __init__(
        self,
        agent: keras.Model,
        cycles: Cycles | OfflineCycles,
        validation: Validation | None,
        budget: Budget,
        hooks: Hooks,
        info_keys: list[str],
    ) -> None:
        self.agent, self.cycles, self.validation = agent, cycles, validation
        self.budget, self.hooks, self.info_keys = budget, hooks, info_keys
        self.position = backup.Position(hooks.callbacks)
        self.diverged = False

        names = cycles.update_keys()
        metrics = agent._runtime.metrics
        self.logs = Logs(
            agent, info_keys, validation is not None, [*(names or []), *(m.name for m in metrics), *cycles.keys]
        )
        monitors.check_monitors(hooks.callbacks, self.logs.values, complete=names is not None)
        monitors.choose_modes(hooks.callbacks, metrics)
        # While the keys of `train_step` are unknown, a monitor may name one that has yet to appear.
        for monitor in map(monitors.monitor_of, hooks.callbacks) if names is None else ():
            if monitor and monitor.endswith("loss"):
                self.logs.values.setdefault(monitor, math.nan)

    def run(self, initial_epoch: int, verbose: Any, stack: contextlib.ExitStack) -> None:
        agent, budget, position = self.agent, self.budget, self.position
        position.epoch, position.spent = initial_epoch, budget.spent_after(initial_epoch)
        stack.callback(setattr, agent._runtime, "position", None)
        self._begin()
        self.spent = position.spent
        self.budget = budget.resumed(position.epoch, position.spent)
        self.epochs = budget.epochs + self.budget.earlier
        self.interrupts = stack.enter_context(Interrupts())
        self.progress = stack.enter_context(contextlib.closing(Progress(verbose, budget.steps, self.spent)))
        logs: dict[str, float] = {}
        for epoch in range(position.epoch, self.epochs):
            if agent.stop_training or budget.is_used_up(self.spent, self.cycles.size):
                break
            logs = self._run_epoch(epoch)
        self.cycles.close()
        agent._runtime.optimizers.finalize()
        for callback in self.hooks.callbacks:
            # It would delete the backup, which is the way back from a divergence.
            if not (self.diverged and isinstance(callback, BackupAndRestore)):
                callback.on_train_end(logs)

    def _begin(self) -> None:
        agent, runtime, callbacks = self.agent, self.agent._runtime, self.hooks.callbacks
        agent.stop_training = False
        monitors.prime(callbacks)
        restored = None
        for callback in callbacks:
            runtime.loaded_position = None
            callback.on_train_begin({})
            if isinstance(callback, BackupAndRestore):
                restored = runtime.loaded_position
        if restored is not None:
            self.position.resume(agent, *restored)
        runtime.position, runtime.loaded_position = self.position, None
        self.cycles.begin(self.hooks, self.info_keys, restored=restored is not None)

    def _run_epoch(self, epoch: int) -> dict[str, float]:
        agent, hooks, logs = self.agent, self.hooks, self.logs
        agent.reset_metrics()
        hooks.each("on_epoch_begin", epoch, {})
        starters = hooks.watching("on_train_batch_begin", "on_batch_begin")
        enders = hooks.watching("on_train_batch_end", "on_batch_end")
        logs.start_epoch()
        goal, batch = self.budget.spent_after(epoch + 1), 0
        while batch == 0 or (self.spent < goal and not agent.stop_training):
            for callback in starters:
                callback.on_train_batch_begin(batch, {})
            steps, report = self.cycles.run(logs, self.interrupts, goal - self.spent)
            self.spent += steps
            if report is not None and report.diverged:
                self._stop_diverged()
            if self.progress.advance(self.spent):
                self.progress.show(logs.read())
            if enders:
                self._end_batch(enders, batch, logs.read())
            batch += 1

        if self.validation and self.validation.is_due(epoch) and not self.diverged:
            validation = self.validation
            logs.add_validation(evaluation.validate(agent, validation.pool, validation.episodes, self.info_keys, hooks))
        values = logs.read()
        stale = logs.values.keys() - logs.fresh
        self.position.epoch, self.position.spent = epoch + 1, self.spent
        self.progress.report_epoch(epoch, self.epochs, values)
        for callback in self._unharmed(hooks.callbacks):
            monitors.end_epoch(callback, epoch, values, stale)
        return values

    def _end_batch(self, callbacks: list[Any], batch: int, values: dict[str, float]) -> None:
        for callback in self._unharmed(callbacks):
            # Before the first update the loss is NaN because it does not exist.
            if not (isinstance(callback, TerminateOnNaN) and "loss" not in self.logs.fresh):
                callback.on_train_batch_end(batch, values)

    def _stop_diverged(self) -> None:
        message = diagnosis.explain_divergence(self.agent)
        if not any(isinstance(callback, TerminateOnNaN) for callback in self.hooks.callbacks):
            raise FloatingPointError(message)
        warnings.warn(message, stacklevel=6)
        self.diverged = self.agent.stop_training = True

    def _unharmed(self, callbacks: list[Any]) -> list[Any]:
        """After a divergence, all but the callbacks that would save the agent."""
        return [c for c in callbacks if not isinstance(c, backup.SAVERS)] if self.diverged else callbacks

"""`imitate`: epochs of cloning, with Keras's callbacks around them."""

import contextlib
import math
from dataclasses import dataclass

import keras
import numpy as np
from keras.callbacks import BackupAndRestore

from kerasrl import _checks
from kerasrl.acting.demonstrations import read_demonstrations, split
from kerasrl.experience.demonstrations import Demonstrations
from kerasrl.fitting import backup, monitors
from kerasrl.fitting.hooks import Hooks, as_list
from kerasrl.fitting.parts import Parts
from kerasrl.fitting.progress import Progress, check_verbose
from kerasrl.learning.cloning import Cloner, CloningPlan
from kerasrl.saving.checkpoint import RunFiles


@dataclass
class Lesson:
    """The arguments of `imitate`, checked."""

    demonstrations: object
    epochs: int
    validation_split: float
    callbacks: object
    batch_size: int
    learning_rate: float
    rehearsal_updates: int
    verbose: int | str

    def __post_init__(self) -> None:
        self.epochs = _checks.count("epochs", self.epochs)
        self.validation_split = _checks.number(0, 0.99)("validation_split", self.validation_split)
        self.batch_size = _checks.count("batch_size", self.batch_size)
        self.learning_rate = _checks.positive("learning_rate", self.learning_rate)
        self.rehearsal_updates = _checks.integer(0)("rehearsal_updates", self.rehearsal_updates)
        self.verbose = check_verbose("verbose", self.verbose)
        if any(isinstance(callback, BackupAndRestore) for callback in as_list(self.callbacks)):
            raise ValueError("`imitate` cannot resume from a backup. Use `ModelCheckpoint` here.")


def imitate(model: keras.Model, parts: Parts, checkpoints: RunFiles, lesson: Lesson) -> keras.callbacks.History:
    spec, learner = parts.policy.spec, parts.learner
    training, validation = read_demonstrations(spec, parts.masking, lesson.demonstrations), None
    if lesson.validation_split:
        training, validation = split(training, lesson.validation_split, whole_episodes=bool(spec.state_size))
    with contextlib.ExitStack() as stack:
        callbacks = stack.enter_context(backup.prepared(checkpoints, as_list(lesson.callbacks)))
        steps = math.ceil(len(training.action) / lesson.batch_size)
        hooks = Hooks(model, callbacks, {"verbose": lesson.verbose, "epochs": lesson.epochs, "steps": steps}, True)
        monitors.check_monitors(hooks.callbacks, ["loss"] if validation is None else ["loss", "val_loss"], True)
        monitors.choose_modes(hooks.callbacks, {})
        with learner.compiler.lock:
            cloner = _prepare(model, parts, training, lesson)
        stack.enter_context(learner.lending(cloner.optimizer))
        progress = stack.enter_context(contextlib.closing(Progress(lesson.verbose, lesson.epochs, unit="epoch")))
        untaught, logs = [variable.numpy() for variable in cloner.variables], {}
        model.stop_training = False
        hooks.each("on_train_begin", {})
        for epoch in range(lesson.epochs):
            hooks.each("on_epoch_begin", epoch, {})
            logs = {"loss": _run_epoch(model, parts, cloner, training, hooks)}
            if validation is not None:
                logs["val_loss"] = _run_epoch(model, parts, cloner, validation, None)
            pairs = enumerate(zip(cloner.variables, untaught))
            moved = [index for index, (variable, value) in pairs if not np.array_equal(variable.numpy(), value)]
            parts.rehearsal.start(cloner, training, lesson.rehearsal_updates, moved)
            progress.advance(epoch + 1)
            progress.report(logs, f"Epoch {epoch + 1}/{lesson.epochs} - ")
            hooks.each("on_epoch_end", epoch, logs)
            if model.stop_training:
                break
        hooks.each("on_train_end", logs)
    learner.start_from_weights()
    return model.history


def _prepare(model: keras.Model, parts: Parts, training: Demonstrations, lesson: Lesson) -> Cloner:
    trainable = {id(variable) for variable in model.trainable_weights}
    if not trainable:
        raise ValueError("All of the agent's weights are frozen, so it cannot imitate.")
    if training.frame.masked:
        parts.adopt_masks(True)
    parts.learner.follow_edits()
    parts.learner.compiler.forget()
    parts.scaling.warn_of_large_values(training.frame, np.zeros(1))
    parts.memory.see_demonstrated(training.frame)
    trained = [position for position, weight in enumerate(model.weights) if id(weight) in trainable]
    return parts.rehearsal.make_cloner(CloningPlan(trained, lesson.batch_size, lesson.learning_rate))


def _run_epoch(model: keras.Model, parts: Parts, cloner: Cloner, steps: Demonstrations, hooks: Hooks | None) -> float:
    """The mean loss. Without `hooks` it only measures."""
    rng = np.random.default_rng(0) if hooks is None else parts.clock.rng
    total, count = 0.0, 0
    for batch, rows in enumerate(cloner.batches(steps, rng)):
        if hooks is not None:
            hooks.each("on_train_batch_begin", batch, {})
        with parts.learner.compiler.lock:
            loss, real = cloner.run(steps, rows, learns=hooks is not None), int((rows >= 0).sum())
        if not math.isfinite(loss):
            raise FloatingPointError("The loss of `imitate` stopped being finite. Lower its `learning_rate`.")
        total, count = total + loss * real, count + real
        if hooks is not None:
            hooks.each("on_train_batch_end", batch, {"loss": total / count})
            if model.stop_training:
                break
    return float(total / count)

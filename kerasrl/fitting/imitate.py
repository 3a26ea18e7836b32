"""`imitate`: epochs of behaviour cloning, on the offline loop."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import keras
import numpy as np

from kerasrl import _checks
from kerasrl.experience.datasets import Dataset
from kerasrl.experience.trajectory import Trajectory
from kerasrl.fitting import backup
from kerasrl.fitting.budget import Budget
from kerasrl.fitting.collecting import collect
from kerasrl.fitting.epochs import Epochs
from kerasrl.fitting.evaluation import Measure, Validation
from kerasrl.fitting.hooks import Hooks, as_list
from kerasrl.fitting.logs import EpochLogs
from kerasrl.fitting.loops import OFFLINE_CYCLE, Listeners, OfflineLoop
from kerasrl.fitting.parts import ALONE, Members, Parts
from kerasrl.fitting.progress import check_verbose
from kerasrl.fitting.rules import is_rule
from kerasrl.fitting.scoring import EvaluateOptions
from kerasrl.learning.cloning import CloningPlan
from kerasrl.learning.logged import read_demonstrations
from kerasrl.learning.updates import Report
from kerasrl.saving.checkpoint import RunFiles

_EPISODES = 100


@dataclass
class ImitateOptions:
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
        self.batch_size = _checks.integer(1, 2**20)("batch_size", self.batch_size)
        self.learning_rate = _checks.positive("learning_rate", self.learning_rate)
        self.rehearsal_updates = _checks.integer(0)("rehearsal_updates", self.rehearsal_updates)
        self.verbose = check_verbose("verbose", self.verbose)


def demonstrate(members: Members, given: object, env: object, episodes: int | None, max_steps: int | None) -> object:
    """The steps that a rule takes in `env`. Any other demonstrations stay as they are."""
    if not is_rule(given):
        if not (env is None and episodes is None and max_steps is None):
            raise ValueError("`env`, `episodes` and `max_episode_steps` apply to a rule, which is a plain function.")
        return given
    if env is None or isinstance(env, Dataset):
        raise ValueError("A rule needs an environment to play in, as in `agent.imitate(rule, env=make_env)`.")
    options = EvaluateOptions(env, _EPISODES if episodes is None else episodes, max_episode_steps=max_steps)
    return collect(members._replace(scripts={ALONE: given}), options, (), ())


class CloningLoop(OfflineLoop):
    """An epoch is one pass over the demonstrations.

    Attributes:
        batches: What an epoch counts as. A recurrent agent's pass is padded, and so has a few more.
    """

    def __init__(self, parts: Parts, steps: Trajectory, plan: CloningPlan, rehearsal_updates: int) -> None:
        super().__init__(self, parts.learner.compiler, 1, None)
        self._regularizer, self._rng, self._steps, self._later = (
            parts.regularizer,
            parts.clock.rng,
            steps,
            rehearsal_updates,
        )
        self.cloning, self.batches = (
            parts.regularizer.make_cloning(plan),
            math.ceil(len(steps.reward) / plan.batch_size),
        )
        self._done = 0

    def begin(self, listeners: Listeners, restored: bool) -> None:
        self.size = 1 if listeners.watch_batches else min(OFFLINE_CYCLE, self.batches)
        if restored and (saved := self._regularizer.cloning) is not None and saved.plan == self.cloning.plan:
            for ours, theirs in zip(self.cloning.own_variables, saved.own_variables):
                ours.assign(theirs)
        self._untaught = [variable.numpy() for variable in self.cloning.variables]

    def trace_updates(self, usual: float) -> list[str]:
        return ["loss"]

    def run_updates(self, count: int, usual: float) -> Report | None:
        if not self._done:
            self._order = self.cloning.shuffled(self._steps, self._rng)
        first, last = (done * len(self._order) // self.batches for done in (self._done, self._done + count))
        self._done = (self._done + count) % self.batches
        totals = self._run(self._steps, self._order[first:last], learns=True)
        if not self._done:
            self._hand_over()
        return Report(["loss"], np.array(totals)[:, None], {})

    def validate(self, steps: Trajectory) -> dict[str, float]:
        with self._lock:
            total, count = self._run(steps, self.cloning.shuffled(steps, np.random.default_rng(0)), learns=False)
        return {"loss": total / count}

    def close(self) -> None:
        if self._done:
            self._done = 0
            self._hand_over()
        self._regularizer.commit(0)

    def _run(self, steps: Trajectory, positions: np.ndarray, learns: bool) -> tuple[float, int]:
        """The summed loss, and the steps that it covers."""
        starts = range(0, len(positions), self.size)
        total = sum(self.cloning.run(steps, positions[at : at + self.size], self.size, learns) for at in starts)
        if not math.isfinite(total):
            raise FloatingPointError("The loss of `imitate` stopped being finite. Lower its `learning_rate`.")
        return total, int((positions >= 0).sum())

    def _hand_over(self) -> None:
        """So that a checkpoint from here on goes on cloning in `fit`."""
        pairs = enumerate(zip(self.cloning.variables, self._untaught))
        moved = [index for index, (variable, value) in pairs if not np.array_equal(variable.numpy(), value)]
        self._regularizer.start(self.cloning, self._steps, self._later, moved)


@contextlib.contextmanager
def open_imitate(
    model: keras.Model, parts: Parts, checkpoints: RunFiles, options: ImitateOptions
) -> Iterator[tuple[Epochs, Budget]]:
    learner = parts.learner
    steps = read_demonstrations(parts.spec, parts.masking, options.demonstrations, parts.states.has_previous)
    if parts.states.has_previous:
        steps = steps._replace(state=parts.states.for_logged(parts.policy.first_state(), steps))
    steps, held_out = _split(steps, options.validation_split, whole_episodes=bool(parts.spec.state_size))
    if not (trainable := {id(variable) for variable in model.trainable_weights}):
        raise ValueError("All of the agent's weights are frozen, so it cannot imitate.")
    trained = [position for position, weight in enumerate(model.weights) if id(weight) in trainable]
    loop = CloningLoop(
        parts, steps, CloningPlan(trained, options.batch_size, options.learning_rate), options.rehearsal_updates
    )
    with backup.prepared(checkpoints, as_list(options.callbacks)) as callbacks, learner.lending(loop.cloning.optimizer):
        hooks = Hooks(
            model, callbacks, {"verbose": options.verbose, "epochs": options.epochs, "steps": loop.batches}, True
        )
        validation = Validation({} if held_out is None else {"": Measure(["loss"], lambda _: loop.validate(held_out))})
        logs = EpochLogs(parts.clock, dict, {}, validation.keys(), ["loss"])
        logs.keep_only("loss", "val_loss")
        epochs = Epochs(model, {}, loop, validation, hooks, logs, checkpoints, "imitate")
        epochs.check_monitors(complete=True)
        with learner.compiler.lock:
            if steps.observation.masked:
                parts.adopt_masks(True)
            learner.follow_edits()
            learner.compiler.forget()
            parts.scaling.warn_of_large_values(steps.observation, np.zeros(1))
            parts.scaling.see_observations(steps.observation)
        yield epochs, Budget(options.epochs * loop.batches, options.epochs, loop.batches)
    learner.start_from_weights()


def _split(steps: Trajectory, share: float, whole_episodes: bool) -> tuple[Trajectory, Trajectory | None]:
    """The rows to train on, and the last `share` of all."""
    if not share:
        return steps, None
    rows = len(steps.reward)
    edges = np.flatnonzero(steps.starts())[1:] if whole_episodes else np.arange(1, rows)
    if not len(edges):
        raise ValueError(f"`validation_split` needs at least two {'episodes' if whole_episodes else 'steps'}.")
    edge = edges[np.abs(edges - rows * (1 - share)).argmin()]
    return steps.at(slice(edge)), steps.at(slice(edge, None))

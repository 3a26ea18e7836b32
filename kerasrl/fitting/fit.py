"""From the arguments of `fit` to a loop, a budget and callbacks, which `epochs.py` then runs."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras

from kerasrl import _checks
from kerasrl.envs.make import is_instance
from kerasrl.envs.open import open_pool
from kerasrl.envs.tensor.pool import TensorPool
from kerasrl.envs.tensor_env import is_tensor_env
from kerasrl.fitting import backup
from kerasrl.fitting.budget import Budget, check_budget
from kerasrl.fitting.compiled import CompiledLoop, obstacle
from kerasrl.fitting.epochs import Epochs
from kerasrl.fitting.evaluation import MOST_COPIES, Validation
from kerasrl.fitting.hooks import Hooks, as_list
from kerasrl.fitting.logs import EpochLogs, check_info_keys
from kerasrl.fitting.loops import LockstepLoop, Loop, OfflineLoop
from kerasrl.fitting.parts import Builder, Parts
from kerasrl.fitting.progress import check_verbose
from kerasrl.fitting.unrolls import UnrollLoop
from kerasrl.saving.checkpoint import Checkpoints


@dataclass
class Request:
    """The arguments of `Agent.fit`, checked."""

    env: object
    steps: int | None
    epochs: int | None
    steps_per_epoch: int | None
    num_envs: int | None
    workers: int
    max_episode_steps: int | None
    validation_env: object
    validation_episodes: int
    validation_freq: int | Sequence[int]
    info_keys: Sequence[str]
    callbacks: object
    initial_epoch: int
    verbose: int | str

    def __post_init__(self) -> None:
        self.steps, self.epochs, self.steps_per_epoch = check_budget(self.steps, self.epochs, self.steps_per_epoch)
        self.info_keys = check_info_keys(self.info_keys)
        self.num_envs = _checks.optional(_checks.count)("num_envs", self.num_envs)
        self.workers = _checks.integer(0)("workers", self.workers)
        self.verbose = check_verbose("verbose", self.verbose)
        self.max_episode_steps = _checks.optional(_checks.count)("max_episode_steps", self.max_episode_steps)
        self.initial_epoch = _checks.integer(0)("initial_epoch", self.initial_epoch)
        self.validation_episodes = _checks.count("validation_episodes", self.validation_episodes)
        check_freq = _checks.counts if isinstance(self.validation_freq, list | tuple) else _checks.count
        self.validation_freq = check_freq("validation_freq", self.validation_freq)
        trained, validated = (getattr(env, "unwrapped", env) for env in (self.env, self.validation_env))
        if is_instance(self.env) and not is_tensor_env(self.env) and trained is validated:
            raise ValueError(
                "`validation_env` is the training environment itself, so validation would break into training's "
                "episodes. Pass a second one, or a function that makes one."
            )

    def budget(self, cycle: int) -> Budget:
        return Budget.plan(self.steps, self.epochs, self.steps_per_epoch, cycle)


class Trainee(NamedTuple):
    """What `fit` needs from an agent, besides Keras's public API.

    Attributes:
        parts: None if it is not built yet.
        status: Gives logs that are read, not averaged.
        actor_timeout: None, unless the agent learns from unrolls.
    """

    builder: Builder
    parts: Parts | None
    checkpoints: Checkpoints
    status: Callable[[], Mapping[str, float]]
    default_num_envs: int
    actor_timeout: Callable[[], float] | None


def fit(model: keras.Model, trainee: Trainee, request: Request) -> keras.callbacks.History:
    with contextlib.ExitStack() as stack:
        parts, loop = _open_loop(trainee, request, stack)
        stack.callback(loop.close)
        validation = _open_validation(trainee.builder, request, stack)
        budget = request.budget(loop.size)
        callbacks = stack.enter_context(backup.prepared(trainee.checkpoints, as_list(request.callbacks)))
        cycles = math.ceil(budget.spent_after(1) / loop.size)
        hooks = Hooks(model, callbacks, {"verbose": request.verbose, "epochs": budget.epochs, "steps": cycles}, True)
        with parts.learner.compiler.lock:
            parts.learner.follow_edits()
            names = loop.trace()
        keys = [*(names or []), *(metric.name for metric in parts.learner.metrics), *loop.keys]
        logs = EpochLogs(parts.clock, trainee.status, list(request.info_keys), validation is not None, keys)
        epochs = Epochs(model, parts, loop, validation, hooks, logs, trainee.checkpoints)
        epochs.check_monitors(complete=names is not None)
        epochs.run(budget, request.initial_epoch, request.verbose)
    return model.history


def _open_loop(trainee: Trainee, request: Request, stack: contextlib.ExitStack) -> tuple[Parts, Loop]:
    if request.env is None:
        offline = OfflineLoop(trainee.parts, request.budget(1).spent_after(1))
        assert trainee.parts is not None
        return trainee.parts, offline
    pool = open_pool(
        request.env,
        trainee.builder.spaces(),
        num_envs=request.num_envs,
        default_num_envs=trainee.default_num_envs,
        workers=request.workers,
        max_steps=request.max_episode_steps,
    )
    stack.enter_context(pool)
    parts = trainee.builder.build_for(pool.interface, "this environment")
    if isinstance(pool, TensorPool):
        callbacks = as_list(request.callbacks)
        if (reason := obstacle(parts, pool.num_envs, callbacks)) is None:
            wants_infos = any(hasattr(callback, "on_episode_end") for callback in callbacks)
            info_keys = None if wants_infos else list(request.info_keys)
            return parts, CompiledLoop(parts, pool, info_keys, unrolls=trainee.actor_timeout is not None)
        warnings.warn(f"The environment is stepped from Python, which is slower, because {reason}.", stacklevel=4)
    if trainee.actor_timeout is None:
        return parts, LockstepLoop(parts, pool)
    return parts, UnrollLoop(parts, pool, trainee.actor_timeout)


def _open_validation(builder: Builder, request: Request, stack: contextlib.ExitStack) -> Validation | None:
    if request.validation_env is None:
        return None
    copies = min(request.validation_episodes, MOST_COPIES)
    pool = open_pool(
        request.validation_env, builder.spaces(), max_steps=request.max_episode_steps, default_copies=copies
    )
    stack.enter_context(pool)
    parts = builder.build_for(pool.interface, "`validation_env`")
    if isinstance(pool, TensorPool):
        pool.use_masks = parts.masking.wanted
        pool.trace()
    freq = request.validation_freq if isinstance(request.validation_freq, int) else tuple(request.validation_freq)
    return Validation(pool, request.validation_episodes, freq, list(request.info_keys))

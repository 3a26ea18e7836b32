"""From the arguments of `fit` to a loop, a budget and callbacks, which `epochs.py` then runs."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras

from kerasrl import _checks
from kerasrl.envs.access import Access
from kerasrl.envs.games.versus import Versus
from kerasrl.envs.make import is_instance
from kerasrl.envs.open import Contest, open_pool
from kerasrl.envs.pool import Pool
from kerasrl.envs.tensor.tensor_pool import TensorPool
from kerasrl.envs.tensor_env import is_tensor_env
from kerasrl.experience.hindsight import HindsightReplayBuffer
from kerasrl.fitting import backup
from kerasrl.fitting.budget import Budget, check_budget
from kerasrl.fitting.casting import Casting
from kerasrl.fitting.compiled import CompiledLoop, obstacle
from kerasrl.fitting.epochs import Epochs
from kerasrl.fitting.evaluation import Validation
from kerasrl.fitting.games import GameLoop
from kerasrl.fitting.hooks import Hooks, as_list
from kerasrl.fitting.logs import EpochLogs, check_info_keys
from kerasrl.fitting.loops import LockstepLoop, Loop, OfflineLoop
from kerasrl.fitting.parts import ALONE, Cast, Member, Parts, metrics_of
from kerasrl.fitting.progress import check_verbose
from kerasrl.fitting.scorers import Setup, open_scorer
from kerasrl.fitting.unrolls import UnrollLoop
from kerasrl.learning.replays import ReplayMemory
from kerasrl.saving.checkpoint import RunFiles


@dataclass
class Request:
    """The arguments of `fit`, checked."""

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
    info_keys: Iterable[str]
    callbacks: object
    initial_epoch: int
    verbose: int | str

    def __post_init__(self) -> None:
        self.steps, self.epochs, self.steps_per_epoch = check_budget(self.steps, self.epochs, self.steps_per_epoch)
        self.logged_infos = check_info_keys(self.info_keys)
        self.num_envs = _checks.optional(_checks.count)("num_envs", self.num_envs)
        self.workers = _checks.integer(0)("workers", self.workers)
        self.verbose = check_verbose("verbose", self.verbose)
        self.max_episode_steps = _checks.optional(_checks.count)("max_episode_steps", self.max_episode_steps)
        self.initial_epoch = _checks.integer(0)("initial_epoch", self.initial_epoch)
        self.validation_episodes = _checks.count("validation_episodes", self.validation_episodes)
        check_freq = _checks.counts if isinstance(self.validation_freq, list | tuple) else _checks.count
        self.validation_freq = check_freq("validation_freq", self.validation_freq)
        self.validation_sets = _by_prefix(self.validation_env)
        envs = [env.game if isinstance(env, Versus) else env for env in (self.env, *self.validation_sets.values())]
        trained, *validated = (getattr(env, "unwrapped", env) for env in envs)
        if is_instance(envs[0]) and not is_tensor_env(envs[0]) and any(env is trained for env in validated):
            raise ValueError(
                "`validation_env` is the training environment itself, so validation would break into training's "
                "episodes. Pass a second one, or a function that makes one."
            )

    def budget(self, cycle: int) -> Budget:
        return Budget.plan(self.steps, self.epochs, self.steps_per_epoch, cycle)


def _by_prefix(validation_env: object) -> dict[str, object]:
    """The environments to validate on, by what their logs have after `val_`."""
    if not isinstance(validation_env, Mapping):
        return {} if validation_env is None else {"": validation_env}
    if not validation_env or not all(name and isinstance(name, str) for name in validation_env):
        raise ValueError(f'Expected `validation_env` to be like {{"easy": env}}. Received: {validation_env!r:.200}.')
    return {f"{name}_": env for name, env in validation_env.items()}


class Trainee(NamedTuple):
    """What `fit` needs from an agent or a team, besides Keras's public API.

    Attributes:
        parts: Those of an agent that is built already.
        status: Gives logs that are read, not averaged.
    """

    cast: Cast
    parts: Parts | None
    checkpoints: RunFiles
    status: Callable[[], Mapping[str, float]]
    access: Access


def fit(model: keras.Model, trainee: Trainee, request: Request) -> keras.callbacks.History:
    with contextlib.ExitStack() as stack:
        members, loop = _open_loop(trainee, request, stack)
        stack.callback(loop.close)
        stack.enter_context(trainee.access.opened(loop.envs))
        for parts in members.values() if request.env is not None else ():
            if isinstance(parts.memory, ReplayMemory) and isinstance(parts.memory.replay, HindsightReplayBuffer):
                stack.enter_context(parts.memory.replay.judge.training_on(request.env, trainee.access))
        validation = _open_validation(trainee.cast, request, stack)
        budget = request.budget(loop.size)
        callbacks = stack.enter_context(backup.prepared(trainee.checkpoints, as_list(request.callbacks)))
        cycles = math.ceil(budget.spent_after(1) / loop.size)
        hooks = Hooks(model, callbacks, {"verbose": request.verbose, "epochs": budget.epochs, "steps": cycles}, True)
        with contextlib.ExitStack() as locks:
            for parts in members.values():
                locks.enter_context(parts.learner.compiler.lock)
                parts.learner.follow_edits()
            names = loop.trace()
        keys = [*(names or []), *metrics_of(members), *loop.keys]
        validated = [] if validation is None else validation.keys()
        logs = EpochLogs(trainee.cast.clock, trainee.status, request.logged_infos, validated, keys)
        epochs = Epochs(model, members, loop, validation, hooks, logs, trainee.checkpoints)
        epochs.check_monitors(complete=names is not None)
        epochs.run(budget, request.initial_epoch, request.verbose)
    return model.history


def _open_loop(trainee: Trainee, request: Request, stack: contextlib.ExitStack) -> tuple[Mapping[str, Parts], Loop]:
    cast = trainee.cast
    if request.env is None:
        cast.alone()
        offline = OfflineLoop(trainee.parts, request.budget(1).spent_after(1))
        assert trainee.parts is not None
        return {ALONE: trainee.parts}, offline
    pool = open_pool(
        request.env,
        cast.spaces(),
        num_envs=request.num_envs,
        default_num_envs=max(member.default_num_envs for member in cast.members.values()),
        workers=request.workers,
        max_steps=request.max_episode_steps,
    )
    stack.enter_context(pool)
    if isinstance(pool, Contest):
        casting = Casting(pool, cast, request.max_episode_steps, request.logged_infos, "this environment", trains=True)
        return casting.parts, GameLoop(casting)
    member = cast.alone()
    if member.has_central_critic:
        raise ValueError("`central_critic` needs a PettingZoo game. With one player, the critic sees all there is.")
    parts = member.builder.build_for(pool.interface, "this environment")
    return {ALONE: parts}, _loop_for(member, parts, pool, request)


def _loop_for(member: Member, parts: Parts, pool: Pool, request: Request) -> Loop:
    if isinstance(pool, TensorPool):
        callbacks = as_list(request.callbacks)
        if (reason := obstacle(parts, pool.num_envs, callbacks)) is None:
            wants_infos = any(hasattr(callback, "on_episode_end") for callback in callbacks)
            info_keys = None if wants_infos else list(request.logged_infos)
            return CompiledLoop(parts, pool, info_keys, member.from_unrolls)
        warnings.warn(f"The environment is stepped from Python, which is slower, because {reason}.", stacklevel=5)
    if member.actor_timeout is None:
        return LockstepLoop(parts, pool)
    return UnrollLoop(parts, pool, member.actor_timeout)


def _open_validation(cast: Cast, request: Request, stack: contextlib.ExitStack) -> Validation | None:
    if not request.validation_sets:
        return None
    scorers = {}
    for prefix, env in request.validation_sets.items():
        setup = Setup(env, request.validation_episodes, request.max_episode_steps, request.logged_infos)
        source = f'`validation_env["{prefix[:-1]}"]`' if prefix else "`validation_env`"
        scorers[prefix] = stack.enter_context(open_scorer(setup, cast, source))
        scorers[prefix].check()
    freq = request.validation_freq if isinstance(request.validation_freq, int) else tuple(request.validation_freq)
    validation = Validation(scorers, cast.clock, request.validation_episodes, freq, request.logged_infos)
    if len(keys := validation.keys()) > len(set(keys)) and len(scorers) > 1:
        raise ValueError(f"Two logs would be `val_{max(keys, key=keys.count)}`. Rename a set of `validation_env`.")
    return validation

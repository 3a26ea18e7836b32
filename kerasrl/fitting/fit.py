"""From the arguments of `fit` to a loop, a budget and callbacks, which `epochs.py` then runs."""

import contextlib
import functools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import keras

from kerasrl import _checks
from kerasrl.envs.access import Access
from kerasrl.envs.environment import is_instance
from kerasrl.envs.games.versus import Versus
from kerasrl.envs.open import open_pool
from kerasrl.envs.tensor.tensor_pool import TensorPool
from kerasrl.envs.tensor_env import is_tensor_env
from kerasrl.envs.worker_pool import WorkerPool
from kerasrl.experience.datasets import Dataset
from kerasrl.fitting import backup
from kerasrl.fitting.budget import Budget, check_budget, updates_per_epoch
from kerasrl.fitting.compiled import CompiledLoop, obstacle
from kerasrl.fitting.epochs import Epochs
from kerasrl.fitting.estimating import ESTIMATE_KEYS, LoggedEvaluation
from kerasrl.fitting.evaluation import Measure, Validation, score
from kerasrl.fitting.hooks import Hooks, as_list
from kerasrl.fitting.logs import EPISODE_KEYS, EpochLogs, check_info_keys
from kerasrl.fitting.loops import OFFLINE_CYCLE, HostLoop, Loop, OfflineLoop
from kerasrl.fitting.parts import ALONE, Member, Members, Parts, metrics_of
from kerasrl.fitting.playing import Playing
from kerasrl.fitting.progress import check_verbose
from kerasrl.fitting.scoring import EvaluateOptions, check_episodes, open_scorer
from kerasrl.fitting.threaded import ThreadedLoop
from kerasrl.learning.logged import read_logged
from kerasrl.learning.replays import ReplayMemory
from kerasrl.saving.checkpoint import RunFiles


@dataclass
class FitOptions:
    """The arguments of `fit`, checked."""

    env: object
    steps: int | None
    minutes: float | None
    epochs: int | None
    steps_per_epoch: int | None
    num_envs: int | None
    workers: int
    max_episode_steps: int | None
    validation_env: object
    validation_data: Dataset | None
    validation_split: float
    validation_episodes: int
    validation_freq: int | Sequence[int]
    info_keys: Iterable[str]
    callbacks: object
    initial_epoch: int
    verbose: int | str

    def __post_init__(self) -> None:
        self._started = time.monotonic()
        self.minutes = _checks.optional(_checks.positive)("minutes", self.minutes)
        self.steps, self.epochs, self.steps_per_epoch = check_budget(self.steps, self.epochs, self.steps_per_epoch)
        self.logged_infos = check_info_keys(self.info_keys)
        self.num_envs = _checks.optional(_checks.count)("num_envs", self.num_envs)
        self.workers = _checks.integer(0)("workers", self.workers)
        self.verbose = check_verbose("verbose", self.verbose)
        self.max_episode_steps = _checks.optional(_checks.count)("max_episode_steps", self.max_episode_steps)
        self.initial_epoch = _checks.integer(0)("initial_epoch", self.initial_epoch)
        self.validation_episodes = check_episodes("validation_episodes", self.validation_episodes)
        check_freq = _checks.counts if isinstance(self.validation_freq, list | tuple) else _checks.count
        self.validation_freq = check_freq("validation_freq", self.validation_freq)
        _checks.optional(_checks.instance_of(Dataset, "kerasrl.Dataset(steps)"))(
            "validation_data", self.validation_data
        )
        if _checks.number(0, 0.99)("validation_split", self.validation_split):
            if not isinstance(self.env, Dataset) or self.validation_data is not None:
                raise ValueError("`validation_split` holds out a share of a `Dataset`, in place of `validation_data`.")
            self.env, self.validation_data = self.env.split(self.validation_split)
        if isinstance(self.env, Dataset) and (self.num_envs or self.workers):
            raise ValueError("`num_envs` and `workers` apply to environments. Leave them out for a `Dataset`.")
        self.validation_sets = _by_prefix(self.validation_env)
        envs = [env.game if isinstance(env, Versus) else env for env in (self.env, *self.validation_sets.values())]
        trained, *validated = (getattr(env, "unwrapped", env) for env in envs)
        if is_instance(envs[0]) and not is_tensor_env(envs[0]) and any(env is trained for env in validated):
            raise ValueError(
                "`validation_env` is the training environment itself, so validation would break into training's "
                "episodes. Pass a second one, or a function that makes one."
            )

    def budget(self, cycle: int) -> Budget:
        budget = Budget.plan(self.steps, self.epochs, self.steps_per_epoch, cycle, self.minutes)
        return replace(budget, started=self._started)


def _by_prefix(validation_env: object) -> dict[str, object]:
    """The environments to validate on, by what their logs have after `val_`."""
    if not isinstance(validation_env, Mapping):
        return {} if validation_env is None else {"": validation_env}
    if not validation_env or not all(name and isinstance(name, str) for name in validation_env):
        raise ValueError(f'Expected `validation_env` to be like {{"easy": env}}. Received: {validation_env!r:.200}.')
    return {f"{name}_": env for name, env in validation_env.items()}


@contextlib.contextmanager
def open_fit(
    model: keras.Model,
    members: Members,
    options: FitOptions,
    checkpoints: RunFiles,
    access: Access,
    status: Callable[[], Mapping[str, float]],
) -> Iterator[tuple[Epochs, Budget]]:
    """`status` gives logs that are read, not averaged."""
    with contextlib.ExitStack() as stack:
        built, loop = _open_loop(members, options, stack)
        stack.callback(loop.close)
        stack.enter_context(access.opened(loop.envs))
        for parts in built.values() if loop.envs is not None else ():
            if isinstance(parts.memory, ReplayMemory):
                parts.memory.set_offline(False)
            if isinstance(parts.memory, ReplayMemory) and (hindsight := parts.memory.replay.hindsight):
                stack.enter_context(hindsight.reward.training_on(options.env, access))
        validation, budget = _open_validation(members, options, stack), options.budget(loop.size)
        callbacks = stack.enter_context(backup.prepared(checkpoints, as_list(options.callbacks)))
        cycles = math.ceil(budget.spent_after(1) / loop.size) if budget.steps_per_epoch or not options.minutes else None
        hooks = Hooks(model, callbacks, {"verbose": options.verbose, "epochs": budget.epochs, "steps": cycles}, True)
        with contextlib.ExitStack() as locks:
            for parts in built.values():
                locks.enter_context(parts.learner.compiler.lock)
                parts.learner.follow_edits()
            names = loop.trace()
        keys = [*(names or []), *metrics_of(built), *loop.keys]
        logs = EpochLogs(members.clock, status, options.logged_infos, validation.keys(), keys)
        epochs = Epochs(model, built, loop, validation, hooks, logs, checkpoints)
        epochs.check_monitors(complete=names is not None)
        yield epochs, budget


def _open_loop(members: Members, options: FitOptions, stack: contextlib.ExitStack) -> tuple[Mapping[str, Parts], Loop]:
    if options.env is None or isinstance(options.env, Dataset):
        return _open_offline(members.alone(), options, stack)
    pool = open_pool(
        options.env,
        members.spaces(),
        num_envs=options.num_envs,
        default_num_envs=max(member.default_num_envs for member in members.agents.values()),
        workers=options.workers,
        max_steps=options.max_episode_steps,
    )
    playing = Playing(stack.enter_context(pool), members, options.logged_infos, "this environment", trains=True)
    in_unrolls = all(member.learns_from_unrolls for member in members.agents.values())
    if isinstance(pool, TensorPool):
        callbacks = as_list(options.callbacks)
        if (reason := obstacle(playing.parts[ALONE], pool.num_envs, callbacks)) is None:
            wants_infos = any(hasattr(callback, "on_episode_end") for callback in callbacks)
            info_keys = None if wants_infos else list(options.logged_infos)
            return playing.parts, CompiledLoop(playing.parts[ALONE], pool, info_keys, in_unrolls)
        warnings.warn(f"The environment is stepped from Python, which is slower, because {reason}.", stacklevel=5)
    return playing.parts, ThreadedLoop(playing, pool) if in_unrolls and isinstance(pool, WorkerPool) else HostLoop(
        playing
    )


def _open_offline(member: Member, options: FitOptions, stack: contextlib.ExitStack) -> tuple[Mapping[str, Parts], Loop]:
    dataset = options.env if isinstance(options.env, Dataset) else None
    if dataset is not None and not hasattr(member.agent, "replay"):
        raise ValueError(
            f"{type(member.agent).__name__} learns only from its own steps. On a `Dataset`, use `kerasrl.IQL()`, or "
            "clone the logged actions with `imitate`."
        )
    parts = member.parts if dataset is None else member.build_for_dataset(dataset)
    if parts is None or not isinstance(memory := parts.memory, ReplayMemory) or (dataset is None and memory.is_empty()):
        raise ValueError(
            "`fit(None)` learns from an off-policy agent's replay, and there is nothing in one. Pass an "
            "environment or a `Dataset`, or fill the replay with `agent.replay.extend(...)`."
        )
    if dataset is None and memory.replay.hindsight:
        memory.replay.hindsight.reward.require_env()
    with parts.learner.compiler.lock:
        if dataset is not None:
            steps = read_logged(parts.spec, parts.masking, dataset)
            assert steps is not None
            stack.enter_context(memory.borrowing(parts.adopt_logged(steps)))
            if options.steps is None and options.steps_per_epoch is None and options.minutes is None:
                options.steps_per_epoch = updates_per_epoch(len(dataset), dataset.episodes, memory.agent.batch_size)
        if not parts.clock.steps:
            memory.agent.prepare_for_logs()
        memory.set_offline(True)
    size = min(OFFLINE_CYCLE, options.budget(1).spent_after(1))
    return {ALONE: parts}, OfflineLoop(memory, parts.learner.compiler, size, parts.clock)


def _open_validation(members: Members, options: FitOptions, stack: contextlib.ExitStack) -> Validation:
    measures, info_keys = {}, options.logged_infos
    for prefix, env in options.validation_sets.items():
        scoring = EvaluateOptions(env, options.validation_episodes, max_episode_steps=options.max_episode_steps)
        source = f'`validation_env["{prefix[:-1]}"]`' if prefix else "`validation_env`"
        scorer = stack.enter_context(open_scorer(scoring, members, info_keys, source))
        scorer.check()
        measures[prefix] = Measure(
            (*EPISODE_KEYS, *info_keys, *scorer.keys), functools.partial(score, scorer, members.clock)
        )
    if (dataset := options.validation_data) is not None:
        if "" in measures:
            raise ValueError('Beside `validation_data`, name the environment: `validation_env={"live": env}`.')
        evaluation = LoggedEvaluation(members.alone().build_for_dataset(dataset), dataset)
        measures[""] = Measure(ESTIMATE_KEYS, evaluation.validate)
    validation = Validation(measures, options.validation_freq)
    if len(keys := validation.keys()) > len(set(keys)) and len(measures) > 1:
        raise ValueError(f"Two logs would be `val_{max(keys, key=keys.count)}`. Rename a set of `validation_env`.")
    return validation

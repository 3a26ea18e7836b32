"""`search`: from a task and a time to the best agent that a race of candidates finds."""

import contextlib
import itertools
import math
import os
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kerasrl import _checks
from kerasrl._compile_cache import sharing_compiled_programs
from kerasrl.analysis.estimates import NotCovered
from kerasrl.envs.registry import pack_registry
from kerasrl.experience.datasets import Dataset
from kerasrl.fitting.budget import ENDLESS
from kerasrl.fitting.progress import Progress, check_verbose
from kerasrl.searching import candidates
from kerasrl.searching.fixed import FixedArguments
from kerasrl.searching.race import Race, common_episodes, ranked
from kerasrl.searching.result import SearchResult, number
from kerasrl.searching.task import Task
from kerasrl.searching.trainer import Setup
from kerasrl.searching.trial import Trial

# Each takes most of a gigabyte.
_MOST_DEFAULT_JOBS = 16
# A first turn must outlast compiling and the warm-up.
_SHORTEST_TURN_SECONDS, _SHORTEST_TURN_STEPS = 20.0, 3000
# Shares of the time: for each validation, for the winner's score, and by which a turn may be late.
_CHECK_SHARE, _SCORE_SHARE, _GRACE_SHARE = 0.004, 0.015, 0.04
_LOADING_SECONDS = 3.0


def search(
    env: object,
    minutes: float = 5,
    *,
    validation_env: object = None,
    jobs: int | None = None,
    seed: int = 0,
    max_episode_steps: int | None = None,
    verbose: int | str = "auto",
    **arguments: object,
) -> SearchResult:
    """Tries agents and settings that suit the task, gives most of the time to the best, and returns the winner.

    Ctrl-C ends it early, with the best so far.

    Example:

    ```python
    result = kerasrl.search("LunarLander-v3", minutes=5)
    print(result)
    result.agent.save("lander.keras")
    ```

    Args:
        env: As in `fit`. An environment that is already made is copied, which Gymnasium's MuJoCo and Box2D ones do
            not allow. Of a `Dataset`, 15% of the episodes are held out to choose the winner, and 15% to score it.
        minutes: For the whole call. It takes longer only if no candidate has a score by then.
        validation_env: An environment or a `Dataset` on which to choose and to score, in place of `env`.
        jobs: Processes that train at once. By default one for each core, up to 16.
        seed: For the candidates and the episodes. Turns are measured in time, so two searches still differ.
        max_episode_steps: Truncates longer episodes.
        verbose: As in `fit`.
        **arguments: Fixed for all candidates, such as `encoder`, `gamma` or `learning_rate`. Each gets a copy. Agents
            that lack one of them are not tried.
    """
    began, seconds = time.monotonic(), 60 * _checks.positive("minutes", minutes)
    seed, cores = _checks.integer(0, 2**31)("seed", seed), _cores()
    jobs = min(cores, _MOST_DEFAULT_JOBS) if jobs is None else _checks.integer(1, 1024)("jobs", jobs)
    verbose = check_verbose("verbose", verbose)
    if arguments.get("limits"):
        raise ValueError("`search` ranks by the return alone, so it cannot keep `limits`. Pass them to `kerasrl.PPO`.")
    task = Task.of(env, validation_env, _checks.optional(_checks.count)("max_episode_steps", max_episode_steps), seed)
    traits, step_seconds = task.probe(seconds, arguments)
    fixed = FixedArguments(arguments)
    suited = _able(candidates.choose(traits, arguments, task.training.takes_copies), fixed)
    # The episodes that choose, and those that score, are far apart.
    first_episode = int(np.random.default_rng(seed).integers(2**29))
    with tempfile.TemporaryDirectory(prefix="kerasrl-search-") as folder, contextlib.ExitStack() as stack:
        # Jobs beyond the candidates try them again with other seeds.
        entries = itertools.islice(itertools.cycle(suited), jobs * math.ceil(len(suited) / jobs))
        trials = [Trial(each, seed + i // len(suited), Path(folder, str(i))) for i, each in enumerate(entries)]
        progress = stack.enter_context(contextlib.closing(Progress(verbose, ENDLESS, seconds=seconds)))
        race, interrupted = Race(trials, _Watch(trials, progress, began)), False
        try:
            setup = Setup(task, fixed, first_episode, _CHECK_SHARE * seconds, pack_registry())
            race.open(setup, jobs, cores // jobs or 1, stack.enter_context(sharing_compiled_programs()))
            ends = began + (1 - _SCORE_SHARE) * seconds - _LOADING_SECONDS
            shortest_turn = max(_SHORTEST_TURN_SECONDS, _SHORTEST_TURN_STEPS * step_seconds)
            race.run(len(suited), ends, shortest_turn, _GRACE_SHARE * seconds)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            race.close()
        started, episodes = [trial for trial in ranked(trials) if trial.folder.exists()], common_episodes(trials)
        if not started or (best := started[0].record.best(episodes)) is None:
            raise KeyboardInterrupt if interrupted else _no_winner(started)
        agent, score = started[0].load(str(best.file), fixed), {}
        with warnings.catch_warnings(record=True) as caught, contextlib.suppress(NotCovered):
            score = task.test.score(agent, first_episode + 2**29, min(_SCORE_SHARE * seconds, 2 if interrupted else 60))
        progress.advance(0, time.monotonic() - began)
    for message in dict.fromkeys([*started[0].record.warnings, *(str(each.message) for each in caught)]):
        warnings.warn(message, stacklevel=2)
    return SearchResult(agent, [_row(trial, episodes, task, arguments) for trial in started], score, interrupted)


def _able(suited: Sequence[candidates.Candidate], fixed: FixedArguments) -> list[candidates.Candidate]:
    """Those whose constructors accept the user's arguments. If none does, the first one's error is the user's."""
    able, errors = [], []
    for candidate in suited:
        try:
            candidate.make(fixed.copy(), 0)
            able.append(candidate)
        except (TypeError, ValueError) as error:
            errors.append(error)
    if not able:
        raise errors[0]
    return able


def _cores() -> int:
    """Those that this process may use, also in a container with a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def _row(trial: Trial, episodes: int, task: Task, arguments: Mapping[str, object]) -> dict[str, Any]:
    record, best = trial.record, trial.record.best(episodes)
    options = {"steps": (best or record).steps, "num_envs": trial.candidate.num_envs}
    options["max_episode_steps"] = task.training.max_episode_steps
    source = "logs" if isinstance(task.training.data, Dataset) else "env"
    fit = ", ".join([source, *(f"{name}={value:_}" for name, value in options.items() if value)])
    return {
        "name": trial.candidate.name,
        "seed": trial.seed,
        "steps": record.steps,
        "seconds": record.seconds,
        "val_episode_return": math.nan if best is None else best.score(episodes),
        "code": f"{trial.candidate.code(arguments, trial.seed)}\nagent.fit({fit})",
        "error": trial.error or (record.refusal if best is None else None),
    }


def _no_winner(trials: Sequence[Trial]) -> Exception:
    for trial in trials:
        if reason := trial.error or trial.record.refusal:
            return RuntimeError(f"No candidate got a score. This is why {trial.candidate.name} did not:\n\n{reason}")
    return RuntimeError("No candidate got a score in time. Give more `minutes`, or `max_episode_steps`.")


class _Watch:
    """Moves the bar, and writes a line for each turn that ends."""

    def __init__(self, trials: Sequence[Trial], progress: Progress, began: float) -> None:
        self._trials, self._progress, self._began = trials, progress, began
        self._turns = [0] * len(trials)

    def __call__(self) -> None:
        episodes = common_episodes(self._trials)
        for index, trial in enumerate(self._trials):
            if trial.turns > self._turns[index]:
                self._turns[index], record = trial.turns, trial.record
                figures = f"steps: {record.steps:,} - val_episode_return: {number(record.score(episodes))}"
                self._progress.write(f"{trial.candidate.name} - {'failed' if trial.error else figures}")
        if math.isfinite(best := max(trial.record.score(episodes) for trial in self._trials)):
            self._progress.show({"episode_return": best})
        self._progress.advance(0, time.monotonic() - self._began)

"""Successive halving: all trials get a short turn, and the time that is left goes to ever fewer."""

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import cloudpickle
import keras

from kerasrl.envs.worker_group import WorkerFailed
from kerasrl.envs.workers import Worker
from kerasrl.searching import trainer, worker_start
from kerasrl.searching.task import MOST_EPISODES
from kerasrl.searching.trial import Trial

# Of the time, for the first turns.
_FIRST_SHARE = 0.45
_POLL_SECONDS = 0.25
# A worker counts as hung once its turn has lasted twice its time, and this long.
_PATIENCE_SECONDS = 60.0


def plan(candidates: int, jobs: int, seconds: float, shortest_turn: float) -> list[int]:
    """How many trials each round has. Each count keeps all jobs busy, and the last is one for each."""
    waves = min(int(_FIRST_SHARE * seconds / shortest_turn), math.ceil(candidates / jobs))
    if jobs == 1 and candidates > 1 and seconds >= 3 * shortest_turn:
        waves = max(waves, 2)
    counts = [max(waves, 1)]
    while counts[-1] > 1:
        counts.append(counts[-1] // 2)
    return [jobs * count for count in counts]


def common_episodes(trials: Sequence[Trial]) -> int:
    """How many episodes every validation so far has played. All are compared on those."""
    return min((len(check.returns) for trial in trials for check in trial.record.checks), default=MOST_EPISODES)


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    episodes = common_episodes(trials)
    return sorted(trials, key=lambda trial: -trial.record.score(episodes))


def survivors(trials: Sequence[Trial], episodes: int, count: int) -> list[Trial]:
    """The leader, and those whose scores and climbs promise most."""
    able = [trial for trial in trials if trial.turns and trial.error is None]
    leader = max(able, key=lambda trial: trial.record.score(episodes), default=None)
    return sorted(able, key=lambda trial: (trial is not leader, -trial.record.promise(episodes)))[:count]


@dataclass
class _Job:
    worker: Worker
    is_ready: bool = False
    trial: Trial | None = None
    hung_at: float = math.inf


class Race:
    """Owns the workers, until `close`.

    Args:
        trials: In the order in which they may start. Those beyond the first round stand in for any that fail.
        watch: Called several times a second.
    """

    def __init__(self, trials: Sequence[Trial], watch: Callable[[], None]) -> None:
        self._trials, self._watch = trials, watch
        self._jobs: list[_Job] = []
        self._last_job: dict[int, _Job] = {}

    def open(self, setup: trainer.Setup, jobs: int, threads: int, variables: Mapping[str, str]) -> None:
        self._setup = cloudpickle.dumps(setup)
        # NumPy's threads spin while they wait, which is ruinous once all cores are taken.
        self._environ = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._environ |= {"TF_NUM_INTRAOP_THREADS": str(threads), "TF_NUM_INTEROP_THREADS": str(threads)}
        # Otherwise the first worker would take all of a GPU's memory.
        self._environ |= {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        self._environ |= {**variables, "KERAS_BACKEND": keras.backend.backend(), "TF_CPP_MIN_LOG_LEVEL": "3"}
        for _ in range(jobs):
            self._add_job()

    def run(self, candidates: int, ends: float, shortest_turn: float, grace: float) -> None:
        """Until `ends`, by `time.monotonic`. Turns that are `grace` seconds late are given up."""
        self._gives_up = ends + grace
        while not all(job.is_ready for job in self._jobs) and not self._is_over():
            self._poll()
        if (left := ends - time.monotonic()) < shortest_turn:
            warnings.warn(
                f"Once its workers had started, the search had {max(left, 0):.0f} seconds left, and a candidate needs "
                f"about {shortest_turn:.0f} to begin to learn. Give it more `minutes`.",
                stacklevel=3,
            )
        counts = plan(candidates, len(self._jobs), left, shortest_turn)
        due = list(self._trials[: counts[0]])
        for number in range(len(counts)):
            later = len(counts) - 1 - number
            # The last round is as long as two others.
            share = 1 if not later else 1 / (later + 2) if number else _FIRST_SHARE
            self._round(due, time.monotonic() + share * (ends - time.monotonic()), later > 0)
            if later:
                due = survivors(self._trials, common_episodes(self._trials), counts[number + 1])

    def close(self) -> None:
        """Ends the workers, and takes in what they had done."""
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.worker.stop(gently=False)
        for trial in self._trials:
            trial.read()

    def _round(self, due: list[Trial], ends: float, goes_on: bool) -> None:
        rivals, self._waiting = [trial.folder for trial in due], list(due)
        while (self._waiting or any(job.trial for job in self._jobs)) and not self._is_over():
            idle = [job for job in self._jobs if job.is_ready and job.trial is None]
            if time.monotonic() > ends and self._has_a_score():
                self._waiting.clear()
            while idle and self._waiting:
                seconds = (ends - time.monotonic()) / math.ceil(len(self._waiting) / len(self._jobs))
                # A worker that still holds a trial's agent need not load and compile it.
                pairs = [(job, trial) for trial in self._waiting for job in idle]
                job, trial = max(pairs, key=lambda pair: self._last_job.get(id(pair[1])) is pair[0])
                idle.remove(job)
                self._waiting.remove(trial)
                trial.folder.mkdir(exist_ok=True)
                turn = trainer.Turn(trial, seconds, common_episodes(self._trials), goes_on, rivals)
                job.worker.request("run_function", trainer.train, turn)
                job.trial, job.hung_at = trial, time.monotonic() + 2 * max(seconds, 0) + _PATIENCE_SECONDS
                self._last_job[id(trial)] = job
            self._poll()

    def _poll(self) -> None:
        Worker.wait([job.worker for job in self._jobs], _POLL_SECONDS)
        for job in list(self._jobs):
            try:
                if (answer := job.worker.result(0)) is None and time.monotonic() > job.hung_at:
                    raise WorkerFailed("It did not end its turn. An environment may hang, or an episode never end.")
            except WorkerFailed as error:
                if not job.is_ready:
                    raise
                job.worker.stop(gently=False)
                self._jobs.remove(job)
                self._add_job()
                self._end_turn(job, str(error))
                continue
            if job.trial is not None:
                job.trial.read()
            if answer is not None:
                failure = None if answer.outcome == "done" else str(answer.value)
                if failure and not job.is_ready:
                    raise WorkerFailed(f"A worker of `search` could not start:\n\n{failure}")
                job.is_ready = True
                self._end_turn(job, failure)
        self._watch()

    def _end_turn(self, job: _Job, error: str | None) -> None:
        trial, job.trial, job.hung_at = job.trial, None, math.inf
        if trial is None:
            return
        trial.read()
        trial.turns, trial.error = trial.turns + 1, error
        if error is not None:
            taken = [*self._waiting, *(each.trial for each in self._jobs)]
            able = [each for each in ranked(self._trials) if each.error is None and each not in taken]
            # After the first round, one that had dropped out comes back.
            self._waiting += [each for each in able if bool(each.turns) == (trial.turns > 1)][:1]

    def _add_job(self) -> None:
        self._jobs.append(job := _Job(Worker(self._environ)))
        job.worker.request("run_function", worker_start.start, self._setup)

    def _has_a_score(self) -> bool:
        return any(trial.record.checks for trial in self._trials)

    def _is_over(self) -> bool:
        """A search that is too short for even one score runs over, since it would have nothing to give."""
        return time.monotonic() > self._gives_up + (0 if self._has_a_score() else 2 * _PATIENCE_SECONDS)

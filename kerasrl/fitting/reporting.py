"""`report`: from a comparison and some of the agent's steps to findings and a page."""

import dataclasses
import functools
import html
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from kerasrl import _checks
from kerasrl._plotting import logs_of
from kerasrl.acting.policy import Mode
from kerasrl.analysis import findings
from kerasrl.analysis.behavior import Behavior, Names, inputs_of, outputs_of
from kerasrl.analysis.comparison import AGENT, Comparison
from kerasrl.analysis.estimates import COVERAGE_TO_GAIN
from kerasrl.envs.games.versus import Versus
from kerasrl.experience.datasets import Dataset
from kerasrl.experience.trajectory import Trajectory
from kerasrl.fitting.collecting import collect
from kerasrl.fitting.diagnosis import run_of
from kerasrl.fitting.estimating import best_actions, read_episodes
from kerasrl.fitting.parts import Members, Parts
from kerasrl.fitting.scoring import EvaluateOptions
from kerasrl.saving import files
from kerasrl.spaces.observations import Observation

# The agent's behaviour is read from about this many steps, whose observations hold up to this many numbers.
_STEPS, _NUMBERS = 5_000, 50_000_000


class Findings(list[str]):
    """A report's findings. A notebook shows its whole page."""

    def __init__(self, sentences: Sequence[str], verdict: str, page: str) -> None:
        super().__init__(sentences)
        self.verdict, self._page = verdict, page

    def _repr_html_(self) -> str:
        return (
            f'<iframe sandbox srcdoc="{html.escape(self._page)}" width="100%" height="900" style="border: 0"></iframe>'
        )


def require_libraries(purpose: str) -> None:
    for module in ("matplotlib", "jinja2"):
        _checks.require(module, "plot", purpose)


class Reporter:
    """Checks all that it can before any episode is played."""

    def __init__(
        self, members: Members, path: Any, history: Any, names: Names, action_names: Sequence[str] | None
    ) -> None:
        require_libraries("`report`")
        parts = members.alone().parts
        assert parts is not None
        self._members, self._parts, self._history, self._action_names = members, parts, history, action_names
        self._logs, self._inputs = None if history is None else logs_of(history), inputs_of(parts.spec, names)
        action = np.zeros((1, *parts.spec.actions.shape), parts.spec.actions.dtype)
        outputs_of(parts.spec, action, action_names, parts.spec.example(1, 1))
        self._path = None if path is None else os.fspath(path)
        if self._path is not None:
            if not self._path.lower().endswith((".html", ".htm")):
                raise ValueError(f'Expected `path` to end in ".html". Received: {self._path}.')
            files.require_usable(self._path)

    def report(self, comparison: Comparison, options: EvaluateOptions) -> Findings:
        from kerasrl.analysis import page

        parts, dataset = self._parts, options.env if isinstance(options.env, Dataset) else None
        columns = self._play(options, comparison) if dataset is None else dataset.steps_for(parts.spec)
        steps = read_episodes(parts.spec, parts.masking, columns)
        behavior = self._behavior(parts, steps)
        found = self._findings(comparison, behavior)
        logged = (
            None if dataset is None else outputs_of(parts.spec, steps.action, self._action_names, steps.observation)
        )
        title = f"{type(parts.learner.agent).__name__} on {_name_of(options.env)}"
        text = page.render(title, comparison, found, self._logs, behavior, steps, logged)
        if self._path is not None:
            with files.writing(self._path, make_parents=True) as staged:
                staged.write_text(text, "utf-8")
        return Findings(found, page.verdict(comparison), text)

    def _play(self, options: EvaluateOptions, comparison: Comparison) -> Mapping[str, Any]:
        """The first of the episodes that were compared."""
        width = sum(math.prod(leaf.shape) for leaf in self._parts.spec.leaves)
        steps, length = min(_STEPS, _NUMBERS // width), max(comparison[AGENT]["episode_length"], 1)
        episodes = min(math.ceil(steps / length), options.episodes)
        return collect(self._members, dataclasses.replace(options, episodes=episodes), (), ())

    def _behavior(self, parts: Parts, steps: Trajectory) -> Behavior:
        action, state = best_actions(parts, steps)
        step = parts.policy.bind(Mode.BEST, steps.observation.masked)

        def decide(observation: Observation, rows: np.ndarray) -> np.ndarray:
            with parts.learner.compiler.lock:
                return step(observation, None if state is None else state[rows], None).action

        return Behavior(parts.spec, steps.observation, action, decide, self._inputs, self._action_names)

    def _findings(self, comparison: Comparison, behavior: Behavior) -> list[str]:
        ours, found = comparison[AGENT], []
        if ours["coverage"] < COVERAGE_TO_GAIN:
            found.append(findings.thin_coverage(ours["coverage"]))
        for name in comparison if not found else ():
            found += findings.no_better(comparison, name) if name != AGENT else []
        found += [findings.over_limit(comparison, cost) for cost in comparison.breaches(AGENT)]
        if only := behavior.only_action():
            found.append(findings.one_action(*only))
        if self._logs is not None:
            run = run_of(self._history, self._logs, self._parts, is_game="win_rate" in ours)
            # The coverage above is that of the agent as it is now.
            run = dataclasses.replace(run, logs={**run.logs, "val_coverage": ()}) if "val_coverage" in run.logs else run
            found += run.findings(ours["episode_return"])
        return found


def _name_of(env: Any) -> str:
    """Its id, or the name of its class or function."""
    env = env.game if isinstance(env, Versus) else env
    if isinstance(env, functools.partial):
        env = env.args[0] if env.func is gymnasium.make and env.args else env.func
    if isinstance(env, str | Dataset):
        return env if isinstance(env, str) else "logged decisions"
    name = getattr(getattr(env, "spec", env), "id", None) or getattr(env, "__name__", None)
    if name in ("env", "parallel_env"):
        return str(env.__module__).rpartition(".")[2]
    return "its environment" if name == "<lambda>" else str(name or type(getattr(env, "unwrapped", env)).__name__)

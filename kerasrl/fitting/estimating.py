"""`evaluate` and validation on a dataset: what a policy would earn, with no environment."""

import math
import types
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from kerasrl.acting.policy import Mode
from kerasrl.analysis.estimates import ESTIMATE_KEYS, Estimate, Estimator, LoggedSteps, NotCovered, figures
from kerasrl.envs.pool import TimeStep
from kerasrl.experience.datasets import Dataset
from kerasrl.experience.trajectory import Trajectory
from kerasrl.fitting.parts import Parts
from kerasrl.fitting.rules import chooser_for
from kerasrl.learning.logged import checked, require_order
from kerasrl.learning.masking import Masking
from kerasrl.networks.normalizers import ObservationCoder
from kerasrl.spaces.observations import BadValue, Observation, ObservationLayout
from kerasrl.spaces.spec import Spec

__all__ = ["ESTIMATE_KEYS", "LoggedEvaluation", "best_actions", "read_episodes"]

_ROWS_AT_ONCE = 8192
_MOST_COMBINATIONS = 1024


class LoggedEvaluation:
    """Estimates returns from one dataset: an agent's, with whatever weights it has at the time, or else those of rules.

    Args:
        choose_from: For rules, as an agent has it.

    Attributes:
        logged: The episodes' own returns.
    """

    def __init__(self, parts: Parts | None, dataset: Dataset, choose_from: str | int | None = None) -> None:
        own = Spec(dataset.observation_space, dataset.action_space, choose_from=choose_from)
        any_agent: Any = types.SimpleNamespace(use_action_mask="auto")
        spec, masking = (own, Masking(own, any_agent)) if parts is None else (parts.spec, parts.masking)
        self._parts, self._spec, actions = parts, spec, spec.actions
        columns = dataset.steps_for(spec)
        if actions.sizes and not actions.single:
            is_masked = "action_mask" in columns or masking.in_observation
            if is_masked or not actions.discrete or math.prod(actions.sizes) > _MOST_COMBINATIONS:
                raise ValueError(
                    f"Estimates from logs take a Discrete, a Box, or up to {_MOST_COMBINATIONS:,} combinations of "
                    f"choices with no masks. Received: {actions.space}. Make the combinations one Discrete."
                )
        self._steps = steps = read_episodes(spec, masking, columns)
        if (propensity := columns.get("propensity")) is None:
            warnings.warn("These logs have no propensities, so they are estimated from the observations.", stacklevel=3)
        elif not ((propensity > 0) & (propensity <= (1 if actions.sizes else math.inf))).all():
            raise ValueError("Expected each `propensity` to be above 0, and for a choice at most 1.")
        elif not actions.sizes:
            # A density, in the units of the agent's actions.
            propensity = propensity * np.prod(np.ptp(actions.decode(np.outer([0, 1], np.ones(actions.width))), axis=0))
        # By the logs' own columns, which may say more about the past policy than the agent's do.
        seen = own.convert(dataset.steps_for(own)["observation"], None, len(dataset))
        mask = spec.legal(steps.observation)
        choices = mask.shape[1] if mask is not None else math.prod(actions.sizes) if actions.sizes else 0
        features, action = _features(own.observations, seen), self._flat(steps.action)
        self._logged = LoggedSteps(features, action, steps.reward, steps.ended, choices, propensity, mask)
        self._estimator = Estimator(self._logged)
        self.logged = self._estimator.logged

    def estimate(self, confidence: float = 0.95) -> dict[str, float]:
        return figures(self.of_agent(), self.logged, self.logged, confidence)

    def validate(self, _: object) -> Mapping[str, float]:
        """An epoch whose policy the logs cannot judge has no figure but its coverage."""
        try:
            return self.estimate()
        except NotCovered as error:
            warnings.warn(f"An epoch has no estimate. {error}", stacklevel=1)
            return {"coverage": error.coverage or 0.0}

    def of_agent(self) -> Estimate:
        assert self._parts is not None
        action, state = best_actions(self._parts, self._steps)
        estimator = self._estimator
        if state is not None:
            # What a recurrent policy does next depends on its state too.
            state = (state - state.mean(axis=0)) / (state.std(axis=0) + 1e-6)
            estimator = Estimator(self._logged._replace(features=np.hstack([self._logged.features, state])))
        return estimator.judge(self._flat(action))

    def of_rule(self, rule: object, rng: np.random.Generator) -> Estimate:
        observation, choices, mask = self._steps.observation, self._logged.choices, self._logged.mask
        if isinstance(rule, str) and choices:
            legal = np.ones((observation.size, choices), np.float32) if mask is None else mask
            return self._estimator.judge(legal / legal.sum(axis=1, keepdims=True))
        chosen = chooser_for(rule, self._spec, rng).choose(TimeStep.first(observation))
        return self._estimator.judge(self._flat(self._spec.actions.encode(chosen, observation.size)))

    def _flat(self, action: np.ndarray) -> np.ndarray:
        actions = self._spec.actions
        if not actions.sizes:
            return np.where(actions.bounded, np.clip(action, -1, 1), action)
        return action if actions.single else np.ravel_multi_index(tuple(action.T), actions.sizes)


def read_episodes(spec: Spec, masking: Masking, columns: Mapping[str, Any]) -> Trajectory:
    """A dataset's columns, as whole episodes."""
    try:
        steps = checked(spec, masking, columns, len(columns["reward"]), with_extras=False)
    except BadValue as error:
        raise ValueError(f"Step {error.row:,} of the dataset has {error.what}. {error.fix}") from error
    masking.require(steps.observation.masked)
    if "next_observation" in columns:
        require_order(steps, "An estimate follows whole episodes")
        steps.ended[:-1] = steps.breaks()
    steps.ended[-1] = True
    return steps


def best_actions(parts: Parts, steps: Trajectory) -> tuple[np.ndarray, np.ndarray | None]:
    """The agent's action in each row, and any state that the logged steps before it have led to."""
    with parts.learner.compiler.lock:
        parts.learner.follow_layer_numbers()
        policy, size = parts.policy, len(steps.reward)
        step, action = policy.bind(Mode.BEST, steps.observation.masked), np.empty_like(steps.action)
        state = policy.first_state().repeat(size, axis=0) if policy.spec.state_size else None
        due = np.arange(size) if state is None else np.flatnonzero(steps.starts())
        while len(due):
            for rows in np.split(due, range(_ROWS_AT_ONCE, len(due), _ROWS_AT_ONCE)):
                action[rows], _, after = step(steps.observation.at(rows), None if state is None else state[rows], None)
                if state is not None:
                    goes_on = ~steps.ended[rows]
                    after = policy.states.after(after, steps.action[rows], np, steps.reward[rows])
                    state[rows[goes_on] + 1] = after[goes_on]
            due = due[:0] if state is None else due[~steps.ended[due]] + 1
    return action, state


def _features(layout: ObservationLayout, observation: Observation) -> np.ndarray:
    coder, rows = ObservationCoder(layout, ["coded"] * len(layout.leaves), "all"), observation.size
    coder.update(observation.leaves)
    parts = []
    for start in range(0, rows, 16 * _ROWS_AT_ONCE):
        coded = layout.flatten(coder.encode(observation.at(slice(start, start + 16 * _ROWS_AT_ONCE)).leaves))
        parts.append(np.hstack([ops.convert_to_numpy(each).reshape(len(each), -1) for each in coded]))
    return np.concatenate(parts)

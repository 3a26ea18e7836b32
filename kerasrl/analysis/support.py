"""How a policy's actions compare with the logged ones: the importance ratio, and which decisions the logs support.

Both classes take `blocks`, lists of rows that together hold each episode once, and fit on the first `folds` of them.
"""

from typing import NamedTuple

import numpy as np

from kerasrl.analysis.features import Features
from kerasrl.analysis.logged import LoggedSteps

_ITERATIONS = 30
# Decisions are judged in groups, by the chance that the logs' policy would make them. The first group has none.
_CHANCES = np.array([0, 0.002, 0.01, 0.04, 0.15, 0.5])
_NEIGHBOURS = 100


class Overlap(NamedTuple):
    """`ratio` has every row's importance ratio. `supported` is from 0 to 1, for the sample `rows`."""

    ratio: np.ndarray
    rows: np.ndarray
    supported: np.ndarray


def _softmax(logits: np.ndarray, legal: np.ndarray) -> np.ndarray:
    logits = np.where(legal, logits, -np.inf)
    odds = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -30)) * legal
    return odds / odds.sum(axis=1, keepdims=True)


def _logistic_regression(states: np.ndarray, action: np.ndarray, legal: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    """Newton's method with a fixed bound on the curvature (Böhning, 1992), and momentum."""
    step = np.linalg.inv(0.5 * (states.T @ states) + np.diag(ridge))
    weights = ahead = np.zeros((states.shape[1], legal.shape[1]))
    for iteration in range(_ITERATIONS):
        error = _softmax(states @ ahead.astype(np.float32), legal)
        error[np.arange(len(action)), action] -= 1
        before, weights = weights, ahead - step @ (states.T @ error + ridge[:, None] * ahead)
        ahead = weights + iteration / (iteration + 3) * (weights - before)
    return weights.astype(np.float32)


class ChoiceSupport:
    """For discrete actions.

    The mean importance ratio is the share of the policy's choices that the logs' policy can make too (Sachdeva et
    al., 2020). A model of the logs' policy sorts the choices into groups, so that a gap does not drown in the noise
    of the rest. It also stands in for missing propensities.
    """

    def __init__(self, steps: LoggedSteps, features: Features, blocks: list[np.ndarray], folds: int) -> None:
        self._steps = steps
        self._rows = np.concatenate(blocks[:folds])
        tried = np.bincount(steps.action, minlength=steps.choices) > 0

        def legal(rows: np.ndarray) -> np.ndarray:
            allowed = np.tile(tried, (len(rows), 1)) if steps.mask is None else tried & steps.mask[rows].astype(bool)
            allowed[np.arange(len(rows)), steps.action[rows]] = True
            return allowed

        halves = np.concatenate(blocks[1:folds:2]), np.concatenate(blocks[:folds:2])
        ridge = features.ridge(0.3, 1.0)[: features.state_size]
        models = [_logistic_regression(features.of_states(r), steps.action[r], legal(r), ridge) for r in halves]
        self._chance, groups = np.zeros(len(steps.action)), []
        for index, rows in enumerate(blocks if steps.propensity is None else blocks[:folds]):
            chances = _softmax(features.of_states(rows) @ models[index % 2], legal(rows))
            self._chance[rows] = chances[np.arange(len(rows)), steps.action[rows]]
            if index < folds:
                groups.append(np.searchsorted(_CHANCES, chances).astype(np.int8))
        self._groups = np.concatenate(groups)

    def overlap(self, policy: np.ndarray) -> Overlap:
        steps, rows, count = self._steps, self._rows, len(_CHANCES) + 1
        if policy.ndim == 1:
            agrees, wanted = (policy == steps.action).astype(float), policy[rows, None] == np.arange(steps.choices)
        else:
            agrees, wanted = policy[np.arange(len(policy)), steps.action].astype(float), policy[rows]
        group = np.searchsorted(_CHANCES, self._chance)
        demand = np.bincount(self._groups.ravel(), wanted.ravel(), count) + 1e-9

        def total(values: np.ndarray) -> np.ndarray:
            return np.bincount(group[rows], values[rows], count)

        if steps.propensity is not None:
            ratio = agrees / np.maximum(steps.propensity, 1e-9)
            share = np.minimum((total(ratio) + 3 * np.sqrt(total(ratio**2))) / demand, 1)
        else:
            # An estimated chance is never quite 0, so a choice counts in full only if the logs make it this often.
            rare = min(0.01, 0.1 / steps.choices)
            ratio = agrees / np.maximum(self._chance, rare)
            share = np.minimum(total(agrees) / demand / rare, 1)
            ratio *= (share * demand / (total(ratio) + 1e-9))[group]
        return Overlap(ratio, rows, (wanted * share[self._groups]).sum(axis=1))


class BoxSupport:
    """For continuous actions.

    No logged action equals the policy's, so a kernel favours the near ones (Kallus and Zhou, 2018). An action is
    supported if it is as near to those of similar states as 99% of the logged actions are.
    """

    def __init__(self, steps: LoggedSteps, features: Features, blocks: list[np.ndarray], folds: int) -> None:
        rng = np.random.default_rng(0)
        self._steps = steps
        self._rows, others = rng.permutation(blocks[0])[:1000], rng.permutation(np.concatenate(blocks[1:folds]))[:8000]
        states, other_states = features.of_states(self._rows), features.of_states(others)
        gram = other_states.T @ other_states + np.diag(features.ridge(1.0, 1.0)[: features.state_size])
        model = np.linalg.solve(gram, other_states.T @ steps.action[others])
        deviations = steps.action[others] - other_states @ model
        self._noise = np.maximum(deviations.std(axis=0), 1e-3)
        apart = (other_states**2).sum(axis=1) - 2 * states @ other_states.T
        count = min(_NEIGHBOURS, len(others))
        nearest = np.argpartition(apart, count - 1, axis=1)[:, :count]
        # What the logs did in similar states, moved by the trend of the actions to this one.
        self._examples = (states @ model)[:, None] + deviations[nearest]
        self._limit = max(float(np.quantile(self._distance(steps.action), 0.99)), 0.25)

    def _distance(self, actions: np.ndarray) -> np.ndarray:
        """To the third nearest example."""
        distances = np.linalg.norm((self._examples - actions[self._rows, None]) / self._noise, axis=2)
        return np.partition(distances, 2, axis=1)[:, 2]

    def overlap(self, policy: np.ndarray) -> Overlap:
        squared = (((policy - self._steps.action) / self._noise) ** 2).sum(axis=1, dtype=float)
        density = 1.0 if self._steps.propensity is None else self._steps.propensity
        # The narrowest kernel that leaves an effective sample of a tenth of the rows.
        for width in np.geomspace(0.1, 10, 21):
            ratio = np.exp((squared.min() - squared) / (2 * width**2)) / density
            ratio /= ratio.mean()
            if np.mean(ratio**2) <= 10:
                break
        return Overlap(ratio, self._rows, (self._distance(policy) <= self._limit).astype(float))

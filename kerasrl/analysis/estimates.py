"""A policy's mean return, estimated from logs of another policy.

Fitted Q evaluation with linear features has its fixed point in closed form (LSTD-Q: Lagoudakis and Parr, 2003). Its
temporal-difference errors, weighted by how much more often the policy would take each step than the logs did, correct
it (Kallus and Uehara, 2020). Those weights solve the transposed equation (Uehara, Huang and Jiang, 2020), so no
ratios are multiplied along an episode. Each episode is judged by models that were fitted on others.
"""

from typing import NamedTuple

import numpy as np

from kerasrl._statistics import Interval
from kerasrl.analysis.features import Features
from kerasrl.analysis.logged import LoggedSteps, NotCovered
from kerasrl.analysis.support import BoxSupport, ChoiceSupport

__all__ = ["Estimate", "Estimator", "LoggedSteps", "NotCovered"]

ESTIMATE_KEYS = ["episode_return", "episode_return_low", "episode_return_high", "logged_return"]
ESTIMATE_KEYS += ["gain", "gain_low", "gain_high", "coverage"]
_MIN_EPISODES = 20
_FOLDS = 5
# The features of a block of episodes hold about this many numbers. The models are fitted on `_FOLDS` blocks.
_BLOCK_SIZE = 8_000_000
_INPUT_RIDGE = 1.5
_UNIT_RIDGES = (0.3, 1.5, 8.0, 40.0)
_RIDGE_TOLERANCE = 0.03
# The ratio of states is fitted with a ridge this many times that of the values.
_RATIO_SMOOTHING = 50
_RESAMPLES = 1000
_COVERAGE_TO_ESTIMATE = 0.5
COVERAGE_TO_GAIN = 0.95


def doubly_robust(start_value: np.ndarray, weight: np.ndarray, error: np.ndarray, episode: np.ndarray) -> np.ndarray:
    """Each episode's estimate: the model's value of its first state, plus its steps' weighted errors."""
    return start_value + np.bincount(episode, weight * error)


def margin_of_error(scores: np.ndarray, surprise: float, confidence: float) -> float:
    """Half the width of a symmetric bootstrap-t interval for the mean of the episodes' `scores`.

    The variance counts one more episode, which is off by `surprise`, for the outcomes too rare to be in the logs.
    """
    # Many episodes are resampled in groups, which keeps the variance of their sum.
    count = min(len(scores), _RESAMPLES)
    sums = np.bincount(np.arange(len(scores)) % count, scores - scores.mean())
    sums = np.append(sums, np.array([1, -1]) * surprise / np.sqrt(2))
    drawn = sums[np.random.default_rng(0).integers(len(sums), size=(_RESAMPLES, len(sums)))]
    spread = np.maximum(drawn.std(axis=1), sums.std() / 4)
    multiple = np.quantile(np.abs(drawn.mean(axis=1)) / spread, confidence)
    return float(multiple * sums.std() * len(sums) / len(scores))


class Estimate(NamedTuple):
    """What some logs say about one policy, in the units of their rewards.

    Attributes:
        scores: Each episode's estimate, under two weightings. The first is the best, and intervals span both.
        surprise: How far off an episode that the logs lack may be.
        doubt: The bias that may be left.
        widening: Of the noise, for the error of models that the episodes share.
    """

    scores: np.ndarray
    surprise: float = 0.0
    doubt: float = 0.0
    widening: float = 1.0
    coverage: float = 1.0

    def mean(self, confidence: float = 0.95) -> Interval:
        means = self.scores.mean(axis=1)
        noise = max(margin_of_error(each, self.surprise, confidence) if self._varies() else 0.0 for each in self.scores)
        margin = self.widening * noise + self.doubt
        return Interval(float(means[0]), float(means.min() - margin), float(means.max() + margin))

    def gain_over(self, other: "Estimate", confidence: float = 0.95) -> Interval:
        """Episode by episode. No gain is claimed for a policy, or over one, that the logs support thinly."""
        surprise, widening = max(self.surprise, other.surprise), max(self.widening, other.widening)
        gain, low, high = Estimate(self.scores - other.scores, surprise, self.doubt + other.doubt, widening).mean(
            confidence
        )
        is_thin = min(self.coverage, other.coverage) < COVERAGE_TO_GAIN
        return Interval(
            gain, min(low, 0.0) if is_thin else low, max(high, 0.0) if other.coverage < COVERAGE_TO_GAIN else high
        )

    def _varies(self) -> bool:
        return bool(self.surprise or np.ptp(self.scores))


def figures(estimate: Estimate, baseline: Estimate, logged: Estimate, confidence: float = 0.95) -> dict[str, float]:
    """What `evaluate` returns for a dataset, with the gain over `baseline`."""
    mean, low, high = estimate.mean(confidence)
    logged_return = float(logged.scores[0].mean())
    low = min(low, logged_return) if estimate.coverage < COVERAGE_TO_GAIN else low
    gain = (0.0, 0.0, 0.0) if estimate is baseline else estimate.gain_over(baseline, confidence)
    return dict(zip(ESTIMATE_KEYS, (mean, low, high, logged_return, *gain, estimate.coverage)))


class _Block(NamedTuple):
    """Features of some whole episodes, for one policy."""

    rows: np.ndarray
    taken: np.ndarray  # Of each logged state and action.
    change: np.ndarray  # Those, less the features of the next state and the policy's action there.
    start: np.ndarray  # Of each first state and the policy's action there.


class _Fit(NamedTuple):
    """What the models say about each episode or step, when fitted without it."""

    start_value: np.ndarray
    error: np.ndarray
    state_ratio: np.ndarray
    balance: np.ndarray


def _solve_without_each_fold(
    matrices: list[np.ndarray], vectors: list[np.ndarray], ridge: np.ndarray
) -> list[np.ndarray]:
    matrix = sum(matrices, np.diag(ridge))
    vector = np.sum(vectors, axis=0, dtype=float)
    return [np.linalg.solve(matrix - m, vector - v).astype(np.float32) for m, v in zip(matrices, vectors)]


def _share_within_reach(weight: np.ndarray, episodes: int) -> float:
    """A rough share of the policy's steps that are in states like the logged ones, read from the steps' weights."""
    size = np.abs(weight) + 1e-9
    # A situation is hardly logged if one step has to stand for a fifth of all episodes.
    common = np.average(size <= episodes / 5, weights=size)
    # True ratios are positive. Weights that cancel by more than two thirds reach beyond the logs.
    inside = 3 * weight.sum() / size.sum()
    return float(np.clip(min(common, inside), 0, 1))


def _not_covered(coverage: float, *, for_actions: bool) -> NotCovered:
    if for_actions:
        cause = "It takes actions that were never, or hardly ever, tried in such states"
        fix = "log decisions of which some are made at random"
    else:
        cause, fix = "It leads to states that the logged episodes never, or hardly ever, reached", "log more episodes"
    return NotCovered(
        f"The logs support only {coverage:.0%} of this policy's decisions. {cause}, so they cannot tell what it "
        f"earns. Keep the policy nearer to the logged one, or {fix}.",
        coverage,
    )


class Estimator:
    """Estimates the undiscounted return of any number of policies from one set of logs.

    Attributes:
        estimated_propensities: Whether the logs have none, so that they are estimated from the features.
        logged: The episodes' own returns.

    Raises:
        NotCovered: If there are too few episodes.
    """

    def __init__(self, steps: LoggedSteps) -> None:
        ended = np.asarray(steps.ended, bool)
        if ended.sum() < _MIN_EPISODES:
            raise NotCovered(
                f"An estimate from logs needs at least {_MIN_EPISODES} episodes, and these have {ended.sum()}. "
                "Hold out more episodes, or log more."
            )
        if not ended[-1]:
            raise ValueError("The last row must end an episode. Mark it in `ended`, or drop its episode.")
        action = np.asarray(steps.action, int if steps.choices else float)
        self._steps = steps = steps._replace(
            features=np.asarray(steps.features, np.float32), action=action, ended=ended
        )
        self.estimated_propensities = steps.propensity is None
        self._first = np.roll(ended, 1)
        self._episode = np.cumsum(self._first) - 1
        lengths = np.bincount(self._episode)
        time = np.arange(len(ended)) - np.flatnonzero(self._first)[self._episode]

        # Where all episodes are equally long, an offset of the rewards adds the same to every policy.
        reward = np.asarray(steps.reward, float)
        offset = reward.mean() if np.ptp(lengths) == 0 else 0.0
        self._unit = float(np.ptp(reward) or np.abs(reward).max() or 1.0)
        self._reward = (reward - offset) / self._unit
        self._returns = np.bincount(self._episode, self._reward)
        self._logged_return = float(reward.sum() / len(lengths))
        self.logged = Estimate(np.tile(np.bincount(self._episode, reward), (2, 1)))

        self._features = Features(steps, time)
        count = int(np.clip(np.ceil(len(ended) * self._features.size / _BLOCK_SIZE), _FOLDS, len(lengths)))
        block = (np.random.default_rng(0).permutation(len(lengths)) % count)[self._episode]
        self._blocks = np.split(np.argsort(block, kind="stable"), np.cumsum(np.bincount(block))[:-1])
        support = ChoiceSupport if steps.choices else BoxSupport
        self._support = support(steps, self._features, self._blocks, _FOLDS)
        self._ridge = self._choose_ridge()
        # The episodes share their models, which adds about a tenth to the error. And the models learn from a sample,
        # so their bias stops shrinking as logs grow. One-step logs with each choice's chance do not rest on them.
        unbiased = ended.all() and steps.choices and steps.propensity is not None
        self._widening = 1.0 if unbiased else 1.1 * max(count / (4 * _FOLDS), 1.0) ** 0.5

    def _choose_ridge(self) -> np.ndarray:
        """The strongest ridge that predicts held-out rewards and returns nearly as well as any."""
        earned = np.cumsum(self._reward)
        to_go = earned[self._steps.ended][self._episode] - earned + self._reward
        parts = []
        for rows in np.concatenate(self._blocks[2:_FOLDS]), np.concatenate(self._blocks[:2]):
            taken = self._features.of_actions(self._features.of_states(rows), self._steps.action[rows])
            parts.append((taken, np.column_stack([self._reward[rows], to_go[rows]]).astype(np.float32)))
        (taken, targets), (held_out, answers) = parts
        gram, moments = taken.T @ taken, taken.T @ targets

        def loss(ridge: np.ndarray) -> float:
            weights = np.linalg.solve(gram + np.diag(ridge), moments).astype(np.float32)
            return float(np.log(np.mean((held_out @ weights - answers) ** 2, axis=0) + 1e-6).sum())

        ridges = [self._features.ridge(_INPUT_RIDGE, units) for units in _UNIT_RIDGES]
        losses = np.array([loss(ridge) for ridge in ridges])
        return ridges[np.flatnonzero(losses <= losses.min() + _RIDGE_TOLERANCE)[-1]]

    def estimate(self, policy: np.ndarray, confidence: float = 0.95) -> dict[str, float]:
        """The policy's mean return and its gain over the logs', with intervals, and the logs' coverage of it.

        Args:
            policy: Its action in each row, in the form of the logged ones. For discrete actions it may also be
                `[rows, choices]` probabilities.
            confidence: The share of logs in which an interval should hold the truth.

        Raises:
            NotCovered: If the logs support less than half of the policy's decisions. From there up to 95%, the
                intervals widen, and that of the gain starts at 0 or below.
        """
        if not 0 < confidence < 1:
            raise ValueError(f"`confidence` must be between 0 and 1, such as 0.95. Received: {confidence}")
        return figures(self.judge(policy), self.logged, self.logged, confidence)

    def judge(self, policy: np.ndarray) -> Estimate:
        """What `estimate` sums up."""
        policy = self._checked(policy)
        overlap = self._support.overlap(policy)
        if overlap.supported.mean() < 0.05:
            raise _not_covered(float(overlap.supported.mean()), for_actions=True)
        fit = self._cross_fit(policy, overlap.ratio)
        # Smooth weights give the best estimate. Balanced ones are noisier, but they follow the policy into rare
        # states, and their spread counts the error of the values too. The intervals span both.
        smooth = fit.state_ratio * overlap.ratio
        weights = smooth, smooth + fit.balance
        actions = float(np.average(overlap.supported, weights=fit.state_ratio[overlap.rows] + 1e-3))
        states = _share_within_reach(weights[1], len(self._returns))
        coverage = min(actions, states, 1.0)
        if coverage < _COVERAGE_TO_ESTIMATE:
            raise _not_covered(coverage, for_actions=actions <= states)

        scores = [doubly_robust(fit.start_value, weight, fit.error, self._episode) for weight in weights]
        # An unsupported decision may earn anything from the worst logged return to the best.
        doubt = (1 - coverage) * max(float(np.ptp(self._returns)), 1.0)
        if not self._steps.choices:
            # The kernel takes out only a part of the model's bias. As much again may be left.
            doubt += abs(float(np.mean(scores[0] - fit.start_value)))

        # The whole range of the rewards, at a typical weight.
        surprise = max(1.0, *(float(np.sum(weight**2) / (np.abs(weight).sum() + 1e-9)) for weight in weights))
        returns = self._logged_return + self._unit * (np.array(scores) - self._returns.mean())
        return Estimate(returns, self._unit * surprise, self._unit * doubt, self._widening, coverage)

    def _block(self, rows: np.ndarray, policy: np.ndarray) -> _Block:
        states = self._features.of_states(rows)
        taken = self._features.of_actions(states, self._steps.action[rows])
        chosen = self._features.of_actions(states, policy[rows])
        change = taken.copy()
        change[:-1] -= chosen[1:] * ~self._steps.ended[rows[:-1], None]
        return _Block(rows, taken, change, chosen[self._first[rows]])

    def _cross_fit(self, policy: np.ndarray, action_ratio: np.ndarray) -> _Fit:
        folds = [self._block(rows, policy) for rows in self._blocks[:_FOLDS]]
        size = self._features.state_size
        starts = [fold.start.sum(axis=0, dtype=float) for fold in folds]

        # The errors of the action values are uncorrelated with every feature.
        matrices = [fold.taken.T @ fold.change for fold in folds]
        rewards = [self._reward[fold.rows].astype(np.float32) @ fold.taken for fold in folds]
        values = _solve_without_each_fold(matrices, rewards, self._ridge)

        # Under the right weights, what flows out of each state is what starts there or flows in.
        flows = []
        for fold in folds:
            ratio = action_ratio[fold.rows].astype(np.float32)
            used = ratio > 1e-6
            flows.append(fold.change[used, :size].T @ (ratio[used, None] * fold.taken[used, :size]))
        ratios = _solve_without_each_fold(
            flows, [start[:size] for start in starts], _RATIO_SMOOTHING * self._ridge[:size]
        )

        def state_ratio(block: _Block, fold: int) -> np.ndarray:
            return np.maximum(block.taken[:, :size] @ ratios[fold], 0)

        # The strong ridge leaves some flow unexplained. The least change of the weights explains it.
        rest = [
            starts[index] - (state_ratio(fold, index) * action_ratio[fold.rows]).astype(np.float32) @ fold.change
            for index, fold in enumerate(folds)
        ]
        balances = _solve_without_each_fold([matrix.T for matrix in matrices], rest, self._ridge)

        fit = _Fit(np.zeros(len(self._returns)), *np.zeros((3, len(self._reward))))
        for index, rows in enumerate(self._blocks):
            block, turn = folds[index] if index < _FOLDS else self._block(rows, policy), index % _FOLDS
            fit.start_value[self._episode[rows][self._first[rows]]] = block.start @ values[turn]
            fit.error[rows] = self._reward[rows] - block.change @ values[turn]
            fit.state_ratio[rows] = state_ratio(block, turn)
            fit.balance[rows] = block.taken @ balances[turn]
        return fit

    def _checked(self, policy: np.ndarray) -> np.ndarray:
        policy, steps = np.asarray(policy), self._steps
        if not steps.choices:
            expected = f"finite actions of shape {steps.action.shape}"
            valid = policy.shape == steps.action.shape and np.isfinite(policy).all()
        elif policy.ndim == 1:
            expected = f"{len(steps.action)} integers from 0 to {steps.choices - 1}"
            valid = policy.shape == steps.action.shape and policy.dtype.kind in "iu"
            valid = valid and policy.min() >= 0 and policy.max() < steps.choices
            policy = policy.astype(int) if valid else policy
        else:
            expected = f"probabilities of shape {(len(steps.action), steps.choices)} that sum to 1 in each row"
            valid = policy.shape == (len(steps.action), steps.choices) and policy.min() >= 0
            valid = valid and np.allclose(policy.sum(axis=1), 1, atol=1e-3)
        if not valid:
            raise ValueError(f"Expected the policy as {expected}. Received: {policy.dtype} of shape {policy.shape}")
        return policy

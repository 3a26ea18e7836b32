"""What is wrong with a run, in sentences that each give their evidence and one thing to try."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kerasrl._statistics import Interval, mean_and_interval
from kerasrl.analysis.comparison import AGENT, RANDOM, Comparison, Played, described, number, texts
from kerasrl.analysis.estimates import COVERAGE_TO_GAIN

# Shares of all that a run has gained.
_FAR_BELOW, _STILL_RISING, _CARRIES_OVER = 0.3, 0.1, 0.5
_COLLAPSED_SHARE = 0.03
# The entropy of a normal distribution that spans about 1% of an action's range.
_COLLAPSED_PER_DIMENSION = -2.5


class Curve(NamedTuple):
    """One log, in the epochs that measured it."""

    steps: np.ndarray
    values: np.ndarray

    def noise(self) -> float:
        """Of one value, from how the curve bends, apart from its two sharpest turns."""
        bends = np.sort(np.abs(np.diff(self.values, 2)))
        # Where a curve is all noise, those that are left average about 1.4 deviations.
        return float(bends[: max(len(bends) - 2, 1)].mean() / 1.4) if len(bends) else math.inf


@dataclass
class Learner:
    """What the logs lack about one agent.

    Attributes:
        name: In its team, or "".
        sizes, dimensions: The choices of each factor of its actions, and how many Box dimensions those have.
        stopped: For each optimizer whose rate has been 0 for long, the step since which it has.
        values: The mean of its values, and the lowest and highest return that its rewards could add up to.
        has_limits: Whether it may rightly give up return, to lower a cost.
    """

    name: str = ""
    sizes: Sequence[int] = ()
    dimensions: int = 0
    stopped: Mapping[str, float] = field(default_factory=dict)
    values: Interval | None = None
    has_limits: bool = False


@dataclass
class Run:
    """One call of `fit`. Apart from `logs`, each field sharpens the findings, and may be unknown.

    Attributes:
        logs: A column for each key, with NaN where an epoch did not measure it.
        is_fresh: Whether the agent began it untrained.
        is_game: Whether other players have a say in training's returns.
        first_returns: Those of training's first episodes.
        validations: The returns of each validation's episodes.
        restored_best, reached_goal: What callbacks did at its end.
    """

    logs: Mapping[str, ArrayLike]
    learners: Sequence[Learner] = ()
    is_fresh: bool = False
    is_game: bool = False
    first_returns: Sequence[float] = ()
    validations: Sequence[np.ndarray] = ()
    restored_best: bool = False
    reached_goal: bool = False

    def curve(self, key: str) -> Curve:
        values = np.asarray(self.logs.get(key, ()), float)
        steps = np.asarray(self.logs.get("steps", ()), float)[: len(values)]
        return Curve(steps[np.isfinite(values)], values[np.isfinite(values)])

    def findings(self, present_return: float = math.nan) -> list[str]:
        """`present_return` is that of the agent's weights now, which may no longer be the run's last."""
        found = [*self._no_reward(), *self._fell(present_return), *self._not_carried_over(), *self._thin_coverage()]
        for learner in self.learners:
            own = [*_stopped(learner), *self._collapsed(learner), *_impossible_values(learner)]
            found += [f'In the member "{learner.name}": {each}' if learner.name else each for each in own]
        return found + self._still_rising()

    def _training(self) -> Curve:
        return self.curve("" if self.is_game else "episode_return")

    def _returns(self) -> tuple[str, Curve, float]:
        """The best measure of the policy, its curve, and the size of the run's gain."""
        is_team = any(learner.name for learner in self.learners)
        validation, training = self.curve("" if is_team else "val_episode_return"), self._training()
        key, curve = ("val_episode_return", validation) if len(validation.values) else ("episode_return", training)
        if not len(curve.values):
            return key, curve, math.nan
        best, worst = curve.values.max(), min([*curve.values, *training.values[:1]])
        # A run whose start was not seen may have gained far more than its curve shows.
        least = 0.1 if self.is_fresh and len(training.values) else 0.6
        return key, curve, float(max(best - worst, least * abs(best)))

    def _no_reward(self) -> list[str]:
        (steps, rewards), returns = self.curve("reward_per_step"), self._training().values
        if not (self.is_fresh and len(rewards)) or self.is_game or not np.allclose(rewards, rewards[0], 1e-6, 0):
            return []
        is_toll = rewards[0] < 0 and len(returns) > 1 and np.allclose(returns, returns[0], 1e-6, 0)
        if not is_toll and (rewards[0] or returns.any()):
            return []
        evidence = f"every episode returned {number(returns[0])}" if is_toll else "each one earned 0"
        return [
            f"Training never saw a reward to learn from. In {steps[-1]:,.0f} steps, {evidence}. Reward progress "
            "towards the goal, or start some episodes near it."
        ]

    def _fell(self, present_return: float) -> list[str]:
        key, curve, gain = self._returns()
        if len(curve.values) < 2 or self.restored_best or any(learner.has_limits for learner in self.learners):
            return []
        peak, best, last = int(curve.values.argmax()), curve.values.max(), curve.values[-1]
        if len(self.validations) == len(curve.values) and len(self.validations[peak]) == len(self.validations[-1]) > 1:
            is_sure = Played(self.validations[peak]).gain_over(Played(self.validations[-1])).low > 0
        else:
            is_sure = best - last > 4 * curve.noise()
        if not is_sure or best - last <= _FAR_BELOW * gain or present_return > (best + last) / 2:
            return []
        return [
            f"The last weights are far below the best. `{key}` fell from {number(best)} at step "
            f"{curve.steps[peak]:,.0f} to {number(last)}. Keep the best: validate, with "
            '`EarlyStopping("val_episode_return", patience=10, restore_best_weights=True)`.'
        ]

    def _still_rising(self) -> list[str]:
        key, curve, gain = self._returns()
        if len(curve.values) < 5 or self.reached_goal:
            return []
        # The last three fifths of the run, of which each must be above the one before.
        size = round(len(curve.values) / 5)
        first, before, last = curve.values[-3 * size :].reshape(3, size).mean(axis=1)
        earlier_best, noise = curve.values[: -2 * size].max(), curve.noise() / math.sqrt(size)
        if last - before <= max(_STILL_RISING * gain, 2 * noise) or before <= first or last <= earlier_best + 2 * noise:
            return []
        return [
            f"It was still improving when training ended. `{key}` rose from {number(before)} to {number(last)} "
            f"over the last {curve.steps[-1] - curve.steps[-1 - size]:,.0f} steps. Train for longer."
        ]

    def _not_carried_over(self) -> list[str]:
        training, validation = self._training().values, self.curve("val_episode_return").values
        if not len(training) or not len(validation) or "val_coverage" in self.logs:
            return []
        lengths = [self.curve(key).values for key in ("episode_length", "val_episode_length")]
        if all(len(each) > 1 and not np.ptp(each) for each in lengths):
            # Episodes of two fixed lengths.
            training = training * lengths[1][0] / lengths[0][0]
            start = training[0]
        else:
            start = np.mean(self.first_returns) if len(self.first_returns) else training[0]
        trained, gap = training[-1], training[-1] - validation.max()
        luck = max((np.ptp(Played(each).mean()[1:]) for each in self.validations[-1:] if len(each) > 1), default=0.0)
        noise = self._training().noise() if len(training) > 2 else 0.0
        least = max(_CARRIES_OVER * (trained - start), 0.25 * max(abs(trained), abs(validation.max())), luck, 3 * noise)
        if trained - start <= max(3 * noise, 0.1 * abs(trained)) or gap <= least:
            return []
        return [
            f"It is good in training and bad in validation. Training's return rose to "
            f"{number(self._training().values[-1])}, and `val_episode_return` never passed {number(validation.max())}. "
            "Train on episodes as varied as validation's. If they already are, the policy may need its random tries: "
            "see `evaluate(env, deterministic=False)`."
        ]

    def _thin_coverage(self) -> list[str]:
        coverage = self.curve("val_coverage").values
        if self.restored_best or not len(coverage) or coverage[-1] >= COVERAGE_TO_GAIN:
            return []
        return [thin_coverage(coverage[-1])]

    def _collapsed(self, learner: Learner) -> list[str]:
        entropy, returns = self.curve("entropy"), self._training()
        limit = _COLLAPSED_SHARE * np.log(learner.sizes).sum() + _COLLAPSED_PER_DIMENSION * learner.dimensions
        if not (len(entropy.values) and len(returns.values) and entropy.values[-1] < limit):
            return []
        # A policy that has found the answer may well be sure of it.
        if len(self.first_returns) > 1:
            start, _, high = mean_and_interval(self.first_returns)
            has_learned = returns.values[-1] > (start + high) / 2
        else:
            start = returns.values[0]
            has_learned = returns.values[-1] > start
        if has_learned or not self.is_fresh:
            return []
        step = entropy.steps[np.argmax(entropy.values < limit)]
        return [
            f"The policy stopped exploring before it had learned. `entropy` had collapsed by step {step:,.0f}, and is "
            f"{number(entropy.values[-1])}. The return went from {number(float(start))} to "
            f"{number(returns.values[-1])}. Lower the learning rate, or raise `entropy_weight`."
        ]


def _stopped(learner: Learner) -> list[str]:
    return [
        f"The learning rate of `{name}` has been 0 since step {step:,.0f}, so its updates changed nothing. Give it a "
        "rate above 0, or a schedule as long as the run."
        for name, step in learner.stopped.items()
    ]


def is_impossible(values: Interval) -> bool:
    slack = (values.high - values.low) / 2
    return bool(slack > 0 and (values.mean > values.high + slack or values.mean < values.low - slack))


def _impossible_values(learner: Learner) -> list[str]:
    if (values := learner.values) is None or not is_impossible(values):
        return []
    return [
        f"Its values are beyond any return. They average {number(values.mean)}, and the rewards can add up only to "
        f"between {number(values.low)} and {number(values.high)}. Lower the learning rate, or let the targets follow "
        "more slowly."
    ]


def thin_coverage(coverage: float) -> str:
    return (
        f"The logs cover the policy thinly. They support {coverage:.0%} of its decisions, and a gain needs "
        f"{COVERAGE_TO_GAIN:.0%}. Log more decisions, with some made at random, as `export(path, explore=0.05)` does."
    )


def no_better(comparison: Comparison, baseline: str) -> list[str]:
    gain = comparison.gain(AGENT, baseline)
    if not gain.low <= 0 or comparison[baseline]["coverage"] < COVERAGE_TO_GAIN or comparison.breaches(baseline):
        return []
    if baseline == RANDOM:
        advice = "Check that the observation holds what a good decision needs, or train for longer."
    elif comparison.logged is not None:
        advice = "Add the columns that a good decision needs, or log more episodes."
    elif gain.low < 0 < gain.high:
        advice = "Compare on more `episodes`, or train for longer."
    else:
        advice = "Train for longer, or start from a rule with `agent.imitate(rule, env=env)`."
    mean, interval = texts(gain, signed=True)
    verdict = "worse" if gain.high < 0 else "no better"
    evidence = f"Its gain is {mean} an episode (95% interval: {interval})."
    return [f"It is {verdict} than {described(baseline)}. {evidence} {advice}"]


def over_limit(comparison: Comparison, cost: str) -> str:
    return (
        f'It breaks its limit on "{cost}". An episode costs {number(comparison[AGENT][cost])}, where '
        f"{number(comparison.limits[cost])} is allowed. Train for longer, or with a lower limit."
    )


def one_action(action: str, decisions: int) -> str:
    return (
        f"It always takes one action, whatever it sees. All {decisions:,} of its decisions were {action}. Check that "
        "the observation shows when another action would pay, and that the reward does pay for it."
    )

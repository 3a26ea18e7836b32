"""Keeps costs under their limits, by charging a price for each: its Lagrange multiplier.

The algorithm learns from rewards less the priced costs. A price rises while episodes cost too much, and looks ahead
along their trend, which damps the swings (Stooke et al., 2020, arXiv:2007.03964). It moves by factors, and errors
count against their own size, so no unit matters.
"""

import math
from collections.abc import Mapping

import keras
import numpy as np
from gymnasium import spaces
from keras import ops

from kerasrl import _checks, backend
from kerasrl._types import Tensor
from kerasrl.experience.trajectory import Trajectory, running_returns
from kerasrl.spaces.extras import EPISODE_COSTS, EPISODE_ENDS, check_extras

# Rates are for each round: so many steps, or so many updates, or one rollout that has more.
_ROUND_STEPS, _ROUND_UPDATES = 2048, 80
# Of the log of a price, at an error of the usual size.
_RATE = 0.1
# The rounds that the means of costs reach back, and that the usual size of an error does.
_RECENT, _EARLIER, _USUAL = 5.0, 8.0, 16.0
# How many times it adds the gap between the latest costs and the recent ones.
_LOOK_AHEAD = 7.0
# It aims under a limit by this share of the usual error, since costs swing about the aim.
_MARGIN = 0.05
# The priced cost, as a share of the rewards' size: from where it grows by factors, and the most that it may be.
_SMALL_SHARE, _LARGEST_SHARE = 0.01, 100.0


def check_limits(name: str, value: object) -> dict[str, float]:
    if not isinstance(value, Mapping) or not value or not all(isinstance(key, str) for key in value):
        raise TypeError(f'Expected `{name}` to be like {{"cost": 25}}, for info["cost"]. Received: {value!r}.')
    check_extras(name, cost_spaces(value))
    return {key: float(_checks.number(-1e18, 1e18)(f'{name}["{key}"]', value[key])) for key in sorted(value)}


def cost_spaces(limits: Mapping[str, float]) -> dict[str, spaces.Space]:
    return dict.fromkeys(limits, spaces.Box(-np.inf, np.inf, (), np.float32))


def with_episode_costs(trajectory: Trajectory, open_sums: Mapping[str, dict[int, float]]) -> Trajectory:
    """Adds what each step's episode has cost so far. `open_sums` holds that for each cost and stream."""
    sums = np.zeros((*trajectory.shape, len(open_sums)), np.float32)
    for column, (name, streams) in enumerate(open_sums.items()):
        costs = trajectory._replace(reward=trajectory.extras[name])
        sums[trajectory.valid, column] = running_returns(costs, 1.0, streams)
    # A copy, since `ended` is later also set where only the rollout ends.
    return trajectory._replace(extras={**trajectory.extras, EPISODE_COSTS: sums, EPISODE_ENDS: trajectory.ended.copy()})


class Prices(keras.Layer):
    """All that it knows is in its weights, which have a number for each cost."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(name="prices", dtype="float32")
        self.names = tuple(names)

        def zeros(name: str, shape: tuple[int, ...] = (len(names),)) -> keras.Variable:
            return self.add_weight(shape=shape, initializer="zeros", trainable=False, name=name)

        self.level, self.cost_size = zeros("level"), zeros("cost_size")
        self.reward_size, self.steps = zeros("reward_size", ()), zeros("steps", ())
        # For `standardize`: means over all steps. The decay is 1 less the discount.
        self.reward, self.cost, self.decay = zeros("reward", ()), zeros("cost"), zeros("decay", ())
        self.deviation = zeros("deviation", ())
        # Of episodes' costs: two running means, and mean squares about 0 and about the limit.
        self.recent, self.earlier = zeros("recent"), zeros("earlier")
        self.square, self.square_error = zeros("square"), zeros("square_error")
        # Rounds in which episodes ended, and since the last one did.
        self.rounds, self.waited = zeros("rounds", ()), zeros("waited", ())
        self.built = True

    def present(self) -> Tensor:
        """In units of reward, for each unit of cost."""
        reward_size = ops.where(self.reward_size > 0, self.reward_size.value, 1.0)
        return _SMALL_SHARE * (ops.exp(self.level) - 1) * _ratio(reward_size, self.cost_size)

    def charge(self, steps: Trajectory, limits: Mapping[str, float], updates: int) -> Trajectory:
        """On tensors. Learns from a rollout that will get so many updates, and takes the costs off its rewards."""
        extras, valid = dict(steps.extras), ops.cast(steps.valid, "float32")
        costs = ops.stack([ops.cast(extras[name], "float32") for name in self.names], axis=-1)
        count = ops.sum(valid)
        self.steps.assign(self.steps + count)
        for mean, size, values in ((self.reward, self.reward_size, steps.reward), (self.cost, self.cost_size, costs)):
            _approach(mean, _mean(values, valid), self._share_of(valid))
            _approach(size, _mean(ops.abs(values), valid), self._share_of(valid))
        self.waited.assign(self.waited + ops.maximum(count / _ROUND_STEPS, updates / _ROUND_UPDATES))
        ends = valid * ops.cast(extras.pop(EPISODE_ENDS), "float32")
        bounds = ops.stack([ops.convert_to_tensor(backend.as_argument(limits[name]), "float32") for name in self.names])
        self._follow(extras.pop(EPISODE_COSTS), ends, bounds)
        return steps._replace(reward=steps.reward - ops.sum(costs * self.present(), axis=-1), extras=extras)

    def standardize(self, steps: Trajectory, discount: Tensor) -> Tensor:
        """After `charge`: rewards under which all values are near 0 and 1 apart, and the best policy is the same.

        Otherwise each move of a price would shift every value, and the critic would spend its time catching up.
        """
        valid = ops.cast(steps.valid, "float32")
        share = self._share_of(valid)
        _approach(self.decay, _mean(1 - discount, valid), share)
        centered = (steps.reward - (1 - discount) * self._usual_value()) * valid
        # In units of the largest term, since a square overflows above 1e19.
        unit = ops.maximum(self.deviation, ops.max(ops.abs(centered)))
        old, new = (ops.square(_ratio(each, unit)) for each in (self.deviation, centered))
        self.deviation.assign(unit * ops.sqrt((1 - share) * old + share * _mean(new, valid)))
        return centered / self._value_unit()

    def in_reward_units(self, value: Tensor) -> Tensor:
        """Of a critic that has learned from what `standardize` gives."""
        return value * self._value_unit() + self._usual_value()

    def logs(self) -> dict[str, float]:
        prices = ops.convert_to_numpy(self.present()).tolist()
        return {f"{name}_price": price for name, price in zip(self.names, prices)}

    def breaches(self, limits: Mapping[str, float]) -> list[str]:
        """A sentence for each limit that the latest episodes have not kept."""
        if not self.rounds.numpy():
            return ["No episode has ended, so `limits` have had no effect. Pass `max_episode_steps`, or train longer."]
        found = []
        columns = (each.numpy().tolist() for each in (self.recent, self.earlier, self.square_error, self.level))
        for name, recent, earlier, square_error, level in zip(self.names, *columns):
            limit = limits[name]
            if min(recent, earlier) > limit + _MARGIN * math.sqrt(square_error):
                advice = "Train longer, or raise the limit."
                if _SMALL_SHARE * math.expm1(level) > _LARGEST_SHARE / 10:
                    advice = "Its price now far outweighs the reward, so probably no policy can meet it."
                found.append(f'The limit of {limit:g} on "{name}" is not met: episodes cost {recent:.4g}. {advice}')
        return found

    def _share_of(self, valid: Tensor) -> Tensor:
        return ops.sum(valid) / ops.maximum(self.steps, 1.0)

    def _usual_value(self) -> Tensor:
        return _ratio(self.reward - ops.sum(self.present() * self.cost), self.decay)

    def _value_unit(self) -> Tensor:
        unit = self.deviation / ops.sqrt(ops.maximum(self.decay, 1e-3))
        # A steady reward has no deviation.
        unit = ops.maximum(unit, 0.01 * ops.abs(self._usual_value()))
        return ops.where(unit > 0, unit, 1.0)

    def _follow(self, sums: Tensor, ends: Tensor, limits: Tensor) -> None:
        """Changes nothing unless an episode has ended."""
        rounds = ops.minimum(self.waited, 1.0) * ops.max(ends)
        self.waited.assign(ops.where(rounds > 0, 0.0, self.waited.value))
        self.rounds.assign(self.rounds + rounds)
        cost = _mean(sums, ends)
        for variable, value, memory in (
            (self.recent, cost, _RECENT),
            (self.earlier, cost, _EARLIER),
            (self.square, _mean(ops.square(sums), ends), _EARLIER),
            (self.square_error, _mean(ops.square(sums - limits), ends), _USUAL),
        ):
            _approach(variable, value, _ratio(rounds, ops.minimum(self.rounds, memory)))
        # The second term lets it forget a start that was far off.
        usual = ops.minimum(ops.sqrt(self.square_error), ops.maximum(ops.abs(limits), ops.sqrt(self.square)))
        aim = limits - _MARGIN * ops.minimum(usual, ops.abs(limits))
        error = _ratio(cost + _LOOK_AHEAD * (cost - self.recent) - aim, usual)
        highest = math.log1p(_LARGEST_SHARE / _SMALL_SHARE)
        self.level.assign(ops.clip(self.level + _RATE * rounds * error, 0.0, highest))


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    """Over `[time, stream]`."""
    weight = weight / ops.maximum(ops.sum(weight), 1.0)
    return ops.sum(values * (weight if len(values.shape) == 2 else weight[..., None]), axis=(0, 1))


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    """0 where `below` is, in ops that every export has."""
    below = ops.convert_to_tensor(below)
    return above * ops.sign(below) / ops.where(below > 0, below, 1.0)


def _approach(variable: keras.Variable, value: Tensor, share: Tensor) -> None:
    variable.assign(variable + share * (value - variable))

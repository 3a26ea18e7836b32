"""Distributions over actions.

They draw by transforming `noise` that the caller supplies, so that every way of running a policy draws
the same action. Discrete distributions take standard Gumbel noise, and the others standard normal noise.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from kerasrl._types import Tensor
from kerasrl.ops.losses import ILLEGAL, masked_argmax, one_hot_along, select

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_SMALL_TABLE = 4096


class Distribution:
    """What `Agent.policy` returns. Acting needs `mode` and `sample`; on-policy learning, all but the last."""

    def mode(self) -> Tensor:
        """The deterministic action."""
        raise NotImplementedError

    def sample(self, noise: Tensor) -> Tensor:
        """A draw, made from the caller's noise: standard Gumbel for discrete actions, and otherwise standard normal."""
        raise NotImplementedError

    def log_prob(self, action: Tensor) -> Tensor:
        """Of each action. `SquashedNormal` lacks it."""
        raise NotImplementedError

    def entropy(self) -> Tensor:
        """Of each row. `SquashedNormal` lacks it."""
        raise NotImplementedError

    def probabilities(self) -> Tensor:
        """Of each choice, for the distributions that have choices."""
        raise NotImplementedError


class Categorical(Distribution):
    """One choice, or independent choices whose logits lie side by side.

    Args:
        logits: `[..., choices]`.
        mask: True for the legal choices, in the shape of `logits`.
        sizes: The number of choices of each factor. With it, actions have a last axis of factors.
    """

    def __init__(self, logits: Tensor, mask: Tensor | None = None, sizes: Sequence[int] | None = None) -> None:
        self._logits = logits if mask is None else ops.where(mask, logits, ILLEGAL)
        self._sizes = sizes
        self._groups = [] if sizes is None else _group_factors(sizes)

    def mode(self) -> Tensor:
        return self._by_factor([masked_argmax(table) for table in self._tables(self._logits)])

    def sample(self, noise: Tensor) -> Tensor:
        scores = self._logits + noise[..., : ops.shape(self._logits)[-1]]
        return self._by_factor([masked_argmax(table) for table in self._tables(scores)])

    def log_prob(self, action: Tensor) -> Tensor:
        actions = [_take(action, group) for group in self._groups] if len(self._groups) > 1 else [action]
        return self._joint([select(table, chosen) for table, chosen in zip(self._log_probs(), actions)])

    def entropy(self) -> Tensor:
        return self._joint([-ops.sum(ops.exp(table) * table, axis=-1) for table in self._log_probs()])

    def probabilities(self) -> Tensor:
        """In the layout of `logits`."""
        tables = [ops.exp(table) for table in self._log_probs()]
        if self._sizes is None:
            return tables[0]
        factors = {
            factor: table[..., row, : self._sizes[factor]]
            for table, group in zip(tables, self._groups)
            for row, factor in enumerate(group.tolist())
        }
        return ops.concatenate([factors[factor] for factor in sorted(factors)], axis=-1)

    def _log_probs(self) -> list[Tensor]:
        return [ops.log_softmax(table, axis=-1) for table in self._tables(self._logits)]

    def _tables(self, scores: Tensor) -> list[Tensor]:
        """For each group `[..., factors, most choices]`, with the choices that a factor lacks made illegal."""
        if self._sizes is None:
            return [scores]
        starts, tables = np.cumsum(self._sizes) - self._sizes, []
        for group in self._groups:
            sizes = np.array(self._sizes)[group, None]
            choices = np.arange(sizes.max())
            table = _take(scores, starts[group, None] + np.minimum(choices, sizes - 1))
            tables.append(ops.where(choices < sizes, table, ILLEGAL))
        return tables

    def _by_factor(self, parts: list[Tensor]) -> Tensor:
        """Joins the groups' results, in the order of the factors."""
        if len(parts) == 1:
            return parts[0]
        return _take(ops.concatenate(parts, axis=-1), np.argsort(np.concatenate(self._groups)))

    def _joint(self, terms: list[Tensor]) -> Tensor:
        return terms[0] if self._sizes is None else ops.sum(self._by_factor(terms), axis=-1)


def _group_factors(sizes: Sequence[int]) -> list[np.ndarray]:
    """The factors that are padded to one size: all, unless that is wasteful. Then those within a factor of 2."""
    if len(sizes) * max(sizes) <= max(4 * sum(sizes), _SMALL_TABLE):
        return [np.arange(len(sizes))]
    octaves = np.ceil(np.log2(sizes))
    return [np.flatnonzero(octaves == octave) for octave in np.unique(octaves)]


def _take(values: Tensor, columns: np.ndarray) -> Tensor:
    return ops.take(values, columns.astype(np.int32), axis=len(values.shape) - 1)


class EpsilonGreedy(Distribution):
    """The legal choice with the highest value or, with probability `epsilon`, any legal choice.

    Args:
        values: `[batch, choices]`. All but `sample` also take more leading axes.
        epsilon: A scalar.
        mask: True for the legal choices.
        sizes: The sizes of several factors. Then `values` has an entry for each combination, in row-major
            order, while masks, noise and actions are by factor, as for `Categorical`.
    """

    def __init__(
        self, values: Tensor, epsilon: Tensor, mask: Tensor | None = None, sizes: Sequence[int] | None = None
    ) -> None:
        self.values, self._mask, self._sizes = values, mask, sizes
        self._epsilon = ops.convert_to_tensor(epsilon, "float32")
        self.legal = mask
        if sizes is not None:
            self._combinations = np.array(list(itertools.product(*map(range, sizes))), np.int32)
            if mask is not None:
                columns = (self._combinations + np.cumsum((0, *sizes[:-1]))).astype(np.int32)
                self.legal = ops.all(_take(mask, columns), axis=-1)

    def mode(self) -> Tensor:
        best = masked_argmax(self.values, self.legal)
        return best if self._sizes is None else ops.take(self._combinations, best, axis=0)

    def sample(self, noise: Tensor) -> Tensor:
        # Gumbel noise is below this threshold with probability epsilon.
        threshold = -ops.log(-ops.log(ops.clip(self._epsilon, 1e-30, 1 - 1e-7)))
        explores = noise[:, -1:] < threshold
        if self._sizes is None:
            return masked_argmax(ops.where(explores, noise[:, :-1], self.values), self.legal)
        return ops.where(explores, Categorical(noise[:, :-1], self._mask, self._sizes).mode(), self.mode())

    def log_prob(self, action: Tensor) -> Tensor:
        if self._sizes is not None:
            strides = np.cumprod((1, *self._sizes[:0:-1]))[::-1].astype(np.int32)
            action = ops.sum(action * strides, axis=-1)
        return select(self._log_probs(), action)

    def entropy(self) -> Tensor:
        return -ops.sum(self.probabilities() * self._log_probs(), axis=-1)

    def _log_probs(self) -> Tensor:
        # Finite for a choice that is never made, so that its probability times this is 0.
        return ops.log(ops.maximum(self.probabilities(), 1e-30))

    def probabilities(self) -> Tensor:
        """In the layout of `values`."""
        legal = ops.ones_like(self.values) if self.legal is None else ops.cast(self.legal, "float32")
        best = one_hot_along(self.values, -1, masked_argmax(self.values, self.legal))
        return (1 - self._epsilon) * best + self._epsilon * legal / ops.sum(legal, axis=-1, keepdims=True)


class Normal(Distribution):
    """Independent normal dimensions along the last axis. `stddev` broadcasts against `mean`."""

    def __init__(self, mean: Tensor, stddev: Tensor) -> None:
        self._mean, self._stddev = mean, ops.convert_to_tensor(stddev, "float32")

    def mode(self) -> Tensor:
        return self._mean

    def sample(self, noise: Tensor) -> Tensor:
        return self._mean + self._stddev * noise

    def log_prob(self, action: Tensor) -> Tensor:
        noise = (action - self._mean) / self._stddev
        return ops.sum(-0.5 * ops.square(noise) - ops.log(self._stddev) - _LOG_SQRT_2PI, axis=-1)

    def entropy(self) -> Tensor:
        return ops.sum(ops.zeros_like(self._mean) + ops.log(self._stddev) + 0.5 + _LOG_SQRT_2PI, axis=-1)


class SquashedNormal(Distribution):
    """The tanh of a normal draw (Haarnoja et al., 2018, arXiv:1801.01290, appendix C)."""

    def __init__(self, mean: Tensor, log_stddev: Tensor) -> None:
        self._mean, self._log_stddev = mean, log_stddev

    def mode(self) -> Tensor:
        return ops.tanh(self._mean)

    def sample(self, noise: Tensor) -> Tensor:
        return self.sample_with_log_prob(noise)[0]

    def sample_with_log_prob(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A draw, and its log-probability."""
        draw = self._mean + ops.exp(self._log_stddev) * noise
        # log(1 - tanh(draw)^2), in a form that stays finite where tanh saturates.
        log_slope = 2 * (math.log(2) - draw - ops.softplus(-2 * draw))
        log_prob = -0.5 * ops.square(noise) - self._log_stddev - _LOG_SQRT_2PI - log_slope
        return ops.tanh(draw), ops.sum(log_prob, axis=-1)


class Joint(Distribution):
    """Choices and continuous values, drawn independently, for a Dict or Tuple action with both.

    An action is one float vector: the index of each choice, and then the values. Noise is Gumbel for the
    choices, and normal in its last columns.

    Args:
        choices: A `Categorical` with `sizes`.
        values: A `Normal`, or another distribution over vectors.
    """

    def __init__(self, choices: Distribution, values: Distribution) -> None:
        self._choices, self._values = choices, values
        shape = values.mode().shape
        if len(choices.mode().shape) != len(shape):
            raise ValueError("Expected `choices` to have an axis of factors. Give the `Categorical` its `sizes`.")
        self._width = shape[-1]

    def mode(self) -> Tensor:
        return _joined(self._choices.mode(), self._values.mode())

    def sample(self, noise: Tensor) -> Tensor:
        gumbel, normal = self._split(noise)
        return _joined(self._choices.sample(gumbel), self._values.sample(normal))

    def log_prob(self, action: Tensor) -> Tensor:
        indices, values = self._split(action)
        return self._choices.log_prob(ops.cast(indices, "int32")) + self._values.log_prob(values)

    def entropy(self) -> Tensor:
        return self._choices.entropy() + self._values.entropy()

    def probabilities(self) -> Tensor:
        """Of the choices."""
        return self._choices.probabilities()

    def _split(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        edge = vector.shape[-1] - self._width
        return vector[..., :edge], vector[..., edge:]


def _joined(indices: Tensor, values: Tensor) -> Tensor:
    return ops.concatenate([ops.cast(indices, "float32"), values], axis=-1)

"""Fixed random features, on which ridge regression fits smooth functions (Rahimi and Recht, 2008)."""

import numpy as np

from kerasrl.analysis.logged import LoggedSteps

# The first two features are a constant and the step's number. The ridge leaves them free.
_FREE = 2
_MAX_INPUTS = 1024
_STATE_UNITS = 128
_ACTION_UNITS = 384
_SAMPLE_ROWS = 5000
_OUTLIER = 8.0


def _units(inputs: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Weights of random ReLU units. Some read a few inputs, as a table's rules do, and some read all."""
    share = np.geomspace(min(2 / inputs, 1), 1, count)
    reads = rng.random((inputs, count)) < share
    reads[0] = True
    weights = reads * rng.standard_normal((inputs, count))
    weights[:_FREE] *= 0.5
    weights[1:] /= np.sqrt(share)
    return (weights * np.sqrt(2 / max(count, 1))).astype(np.float32)


class Features:
    """Describes the logged states, alone or with any actions. Each part has a norm of about 1.

    Attributes:
        state_size: The number of features of a state. They are also the first features of a state and an action.
        size: The number of features of a state and an action.
    """

    def __init__(self, steps: LoggedSteps, time: np.ndarray) -> None:
        rng = np.random.default_rng(0)
        self._steps, self._time = steps, time
        sample = steps.features[rng.permutation(len(time))[:_SAMPLE_ROWS]]
        self._mean = sample.mean(axis=0)
        self._scale = max(float(np.clip(sample - self._mean, -_OUTLIER, _OUTLIER).var(axis=0).sum()) ** 0.5, 0.5)
        self._time_mean, self._time_scale = float(time.mean()), max(float(time.std()), 0.5)
        width = min(sample.shape[1], _MAX_INPUTS)
        self._projection = None
        if sample.shape[1] > width:
            self._projection = rng.standard_normal((sample.shape[1], width), np.float32) / width**0.5
        self._inputs = _FREE + width
        self._state_units = _units(self._inputs, _STATE_UNITS, rng)
        self.state_size = self._inputs + _STATE_UNITS
        if steps.choices:
            # Each action has its own copy of a few features. Where actions are very many, some share one.
            self._copies = min(steps.choices, _ACTION_UNITS)
            each = _ACTION_UNITS // self._copies
            self._own_inputs = self._inputs if self._inputs <= each else min(_FREE, each)
            self._action_units = _units(self._inputs, each - self._own_inputs, rng)
            is_unit = np.tile(np.arange(each) >= self._own_inputs, self._copies)
        else:
            numbers = steps.action.shape[1]
            self._action_mean = steps.action.mean(axis=0)
            self._action_scale = np.maximum(steps.action.std(axis=0), 1e-3) * numbers**0.5
            self._action_units = _units(self._inputs + numbers, _ACTION_UNITS, rng)
            is_unit = np.arange(2 * numbers + _ACTION_UNITS) >= 2 * numbers
        self._is_unit = np.append(np.arange(self.state_size) >= self._inputs, is_unit)
        self.size = len(self._is_unit)

    def ridge(self, inputs: float, units: float) -> np.ndarray:
        """The penalty on the weight of each feature."""
        return np.where(np.arange(self.size) < _FREE, 1e-4, np.where(self._is_unit, units, inputs))

    def of_states(self, rows: np.ndarray) -> np.ndarray:
        """A constant, the step's number, the inputs, and random units."""
        scaled = np.clip(self._steps.features[rows] - self._mean, -_OUTLIER, _OUTLIER) / self._scale
        if self._projection is not None:
            scaled = scaled @ self._projection
        clock = (self._time[rows] - self._time_mean) / self._time_scale
        inputs = np.column_stack([np.ones(len(rows), np.float32), clock.astype(np.float32), scaled])
        return np.hstack([inputs, np.maximum(inputs @ self._state_units, 0)])

    def of_actions(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Adds actions to `of_states`. For rows of probabilities, this is the mean over the actions."""
        inputs = states[:, : self._inputs]
        if not self._steps.choices:
            scaled = ((actions - self._action_mean) / self._action_scale).astype(np.float32)
            units = np.maximum(np.hstack([inputs, scaled]) @ self._action_units, 0)
            return np.hstack([states, scaled, scaled**2, units])
        if actions.ndim == 1:
            shares = np.eye(self._copies, dtype=np.float32)[actions % self._copies]
        else:
            padded = np.pad(actions, [(0, 0), (0, -actions.shape[1] % self._copies)])
            shares = padded.reshape(len(actions), -1, self._copies).sum(axis=1, dtype=np.float32)
        own = np.hstack([inputs[:, : self._own_inputs], np.maximum(inputs @ self._action_units, 0)])
        return np.hstack([states, (shares[:, :, None] * own[:, None]).reshape(len(states), -1)])

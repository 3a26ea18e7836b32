"""How sure a mean over a few seeds or episodes is."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# The 97.5% quantile of Student's t for 0 to 5 degrees of freedom, and of the normal distribution.
_FIRST_QUANTILES, _NORMAL = (np.nan, 12.706, 4.303, 3.182, 2.776, 2.571), 1.95996


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def mean_and_interval(samples: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean along the first axis, and the two ends of its 95% t interval. One sample gives NaN for those."""
    values = np.asarray(samples, float)
    mean, freedom = values.mean(axis=0), len(values) - 1
    # Fisher's expansion, which is within 0.1% from there on.
    series = _NORMAL + 2.3723 / max(freedom, 1) + 2.8225 / max(freedom, 1) ** 2 + 2.5559 / max(freedom, 1) ** 3
    quantile = _FIRST_QUANTILES[freedom] if freedom < len(_FIRST_QUANTILES) else series
    radius = quantile * values.std(axis=0) / np.sqrt(max(freedom, 1))
    return mean, mean - radius, mean + radius

"""How sure a mean over a few seeds is."""

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 2000


def mean_and_interval(samples: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean along the first axis, and the two ends of its 95% percentile bootstrap interval."""
    values = np.asarray(samples, float)
    count = len(values)
    shares = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES) / count
    low, high = np.percentile(shares @ values, [2.5, 97.5], axis=0)
    return values.mean(axis=0), low, high

"""keras-rl's `rl.random`: noise for DDPGAgent, in the units of the actor's output. It draws from `np.random`."""

import math

import numpy as np

from kerasrl import _checks

__all__ = ["AnnealedGaussianProcess", "GaussianWhiteNoiseProcess", "OrnsteinUhlenbeckProcess", "RandomProcess"]


class RandomProcess:
    """The base of all noise. A subclass overrides `sample`."""

    def sample(self) -> np.ndarray:
        """One value for each dimension of the action."""
        raise NotImplementedError(f"{type(self).__name__} must override `sample`.")

    def reset_states(self) -> None:
        """Called at the start of each episode."""


class AnnealedGaussianProcess(RandomProcess):
    """Noise around `mu`, whose scale falls from `sigma` to `sigma_min`, if given, in `n_steps_annealing` samples."""

    def __init__(self, mu: float | np.ndarray, sigma: float, sigma_min: float | None, n_steps_annealing: int) -> None:
        self.mu, self.sigma = mu, _checks.non_negative("sigma", sigma)
        self.sigma_min = _checks.optional(_checks.number(0, self.sigma))("sigma_min", sigma_min)
        self.n_steps_annealing = _checks.positive("n_steps_annealing", n_steps_annealing)
        self.n_steps = 0

    @property
    def current_sigma(self) -> float:
        if self.sigma_min is None:
            return self.sigma
        return float(np.interp(self.n_steps, (0, self.n_steps_annealing), (self.sigma, self.sigma_min)))


class GaussianWhiteNoiseProcess(AnnealedGaussianProcess):
    """Independent normal noise, `size` values at a time."""

    def __init__(
        self,
        mu: float | np.ndarray = 0.0,
        sigma: float = 1.0,
        sigma_min: float | None = None,
        n_steps_annealing: int = 1000,
        size: int | tuple[int, ...] = 1,
    ) -> None:
        super().__init__(mu, sigma, sigma_min, n_steps_annealing)
        self.size = size

    def sample(self) -> np.ndarray:
        noise = self.mu + self.current_sigma * np.random.standard_normal(self.size)
        self.n_steps += 1
        return noise


class OrnsteinUhlenbeckProcess(AnnealedGaussianProcess):
    """Noise that drifts: `x += theta * (mu - x) * dt + sigma * sqrt(dt) * normal`.

    Each episode starts at a normal draw with the mean `mu` and the scale `sigma`.
    """

    def __init__(
        self,
        theta: float,
        mu: float | np.ndarray = 0.0,
        sigma: float = 1.0,
        dt: float = 1e-2,
        size: int | tuple[int, ...] = 1,
        sigma_min: float | None = None,
        n_steps_annealing: int = 1000,
    ) -> None:
        super().__init__(mu, sigma, sigma_min, n_steps_annealing)
        self.theta, self.dt, self.size = _checks.non_negative("theta", theta), _checks.positive("dt", dt), size
        self.reset_states()

    def sample(self) -> np.ndarray:
        pull = self.theta * self.dt * (self.mu - self.x_prev)
        self.x_prev: np.ndarray = self.x_prev + pull + math.sqrt(self.dt) * self._shock()
        self.n_steps += 1
        return self.x_prev

    def reset_states(self) -> None:
        self.x_prev = self.mu + self._shock()

    def _shock(self) -> np.ndarray:
        return self.current_sigma * np.random.standard_normal(self.size)

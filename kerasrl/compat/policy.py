"""keras-rl's `rl.policy`: ways to choose an action from Q-values. They draw from `np.random`."""

from typing import Any

import numpy as np

from kerasrl import _checks
from kerasrl.compat._lacking import lacking

__all__ = ["BoltzmannQPolicy", "EpsGreedyQPolicy", "GreedyQPolicy", "LinearAnnealedPolicy", "Policy"]


class Policy:
    """The base of all policies. A subclass overrides `select_action`, and may read `self.agent`."""

    agent: Any

    def select_action(self, q_values: np.ndarray) -> int:
        raise NotImplementedError(f"{type(self).__name__} must override `select_action`.")

    @property
    def metrics_names(self) -> list[str]:
        return []

    @property
    def metrics(self) -> list[float]:
        """A value for each of `metrics_names`, logged with each update."""
        return []

    def attach_to(self, agent: object) -> None:
        """An agent calls this when it is given the policy."""
        self._set_agent(agent)

    def _set_agent(self, agent: object) -> None:
        """Under keras-rl's name, since the policies of scripts override it and call it."""
        self.agent = agent


class GreedyQPolicy(Policy):
    """Takes the action with the highest value."""

    def select_action(self, q_values: np.ndarray) -> int:
        return int(np.argmax(q_values))


class EpsGreedyQPolicy(Policy):
    """Takes any action with probability `eps`, and otherwise the best one."""

    def __init__(self, eps: float = 0.1) -> None:
        self.eps = _checks.fraction("eps", eps)

    def select_action(self, q_values: np.ndarray) -> int:
        explores = np.random.random() < self.eps
        return int(np.random.randint(len(q_values)) if explores else np.argmax(q_values))


class BoltzmannQPolicy(Policy):
    """Draws from the softmax of `q_values / tau`, with that quotient kept within `clip`."""

    def __init__(self, tau: float = 1.0, clip: tuple[float, float] = (-500.0, 500.0)) -> None:
        if np.shape(clip) != (2,) or not clip[0] < clip[1]:
            raise ValueError(f"Expected `clip` to be (low, high), with low below high. Received: {clip!r}.")
        self.tau, self.clip = _checks.positive("tau", tau), clip

    def select_action(self, q_values: np.ndarray) -> int:
        logits = (np.asarray(q_values, np.float64) / self.tau).clip(*self.clip)
        # The Gumbel-max trick, which takes no exponential that could overflow.
        return int(np.argmax(logits + np.random.gumbel(size=len(logits))))


class LinearAnnealedPolicy(Policy):
    """Lowers one attribute of another policy as `fit` goes on. Each `fit` starts again from `value_max`.

    Args:
        inner_policy: The policy that chooses.
        attr: The name of its attribute, such as "eps" or "tau".
        value_max: The value at the first step.
        value_min: The value from `nb_steps` on.
        value_test: The value outside training, where this is the agent's `test_policy`.
        nb_steps: The length of the descent.
    """

    def __init__(
        self, inner_policy: Policy, attr: str, value_max: float, value_min: float, value_test: float, nb_steps: int
    ) -> None:
        self.inner_policy = _checks.instance_of(Policy, "EpsGreedyQPolicy()")("inner_policy", inner_policy)
        if not hasattr(inner_policy, attr):
            raise ValueError(
                f"Expected `attr` to be an attribute of {type(inner_policy).__name__}. Received: {attr!r}."
            )
        self.attr = attr
        self.value_min = _checks.number()("value_min", value_min)
        self.value_max = _checks.number(self.value_min)("value_max", value_max)
        self.value_test = _checks.number()("value_test", value_test)
        self.nb_steps = _checks.positive("nb_steps", nb_steps)

    def get_current_value(self) -> float:
        if not self.agent.training:
            return self.value_test
        return float(np.interp(self.agent.step, (0, self.nb_steps), (self.value_max, self.value_min)))

    def select_action(self, q_values: np.ndarray) -> int:
        setattr(self.inner_policy, self.attr, self.get_current_value())
        return self.inner_policy.select_action(q_values=q_values)

    @property
    def metrics_names(self) -> list[str]:
        return ["mean_" + self.attr]

    @property
    def metrics(self) -> list[float]:
        return [getattr(self.inner_policy, self.attr)]

    def _set_agent(self, agent: object) -> None:
        super()._set_agent(agent)
        self.inner_policy.attach_to(agent)


__getattr__ = lacking(
    __name__,
    **dict.fromkeys(
        ("MaxBoltzmannQPolicy", "BoltzmannGumbelQPolicy", "SoftmaxPolicy"),
        "Use BoltzmannQPolicy, or subclass Policy and override `select_action(q_values)`.",
    ),
)

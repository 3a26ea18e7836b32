"""An off-policy agent that is fed and paced from outside. `kerasrl.compat` stands on it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kerasrl._types import Batch, Logs, Tensor
from kerasrl.acting.policy import Mode
from kerasrl.agents.off_policy import OffPolicyAgent
from kerasrl.experience.replay import ReplayBuffer
from kerasrl.networks.outputs import Range
from kerasrl.spaces.observations import Observation


class PacedAgent(OffPolicyAgent):
    """Learns from batches that `draw` supplies.

    Its own replay stays empty, because keras-rl's memory holds states from before `process_state_batch`,
    which may differ from the networks' input in shape and dtype.

    Args:
        draw: From a batch size to a batch.
        soft_rate: How far targets move in each update. With 0, only `copy_targets` moves them.
    """

    def __init__(self, *, draw: Callable[[int], Batch], soft_rate: float, **kwargs: Any) -> None:
        rate = soft_rate or 1.0
        # keras-rl leaves all scaling to the script's processor.
        kwargs |= {"normalize_observations": False, "normalize_rewards": False}
        super().__init__(
            replay=ReplayBuffer(1), updates_per_step=1, target_update_period=1, target_update_rate=rate, **kwargs
        )
        self._draw, self._soft = draw, soft_rate > 0

    @property
    def metric_names(self) -> list[str]:
        return [metric.name for metric in self._learner.metrics]

    def batch_action_values(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        policy = self._built_parts().policy
        return np.array(policy.bind_query(policy.action_values, masked=False)(Observation(tuple(inputs)), None))

    def batch_actions(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """The best ones, which no Box has clipped."""
        step = self._built_parts().policy.bind(Mode.BEST, masked=False)
        return np.array(step(Observation(tuple(inputs)), None, None).action)

    def learn(self, step: int) -> dict[str, float]:
        """Runs one update, and returns its logs."""
        self._clock.steps = step
        self._learner.follow_edits()
        report = self._memory.run_updates(1, usual=1)
        assert report is not None
        if report.diverged:
            raise FloatingPointError(self._built_parts().scaling.explain_divergence(step))
        return report.means()

    def copy_targets(self) -> None:
        self._learner.targets.copy_sources()

    def output_range(self, name: str, output: int = 0) -> Range:
        return dataclasses.replace(super().output_range(name, output), as_trained=True)

    def _refuse_guesses(self) -> None:
        """keras-rl takes every network as it is."""

    def sample_batch(self) -> Batch:
        return self._draw(self.batch_size)

    def train_step(self, data: Batch) -> Logs:
        # keras-rl reports each update's own metrics.
        self.reset_metrics()
        return super().train_step(data)

    def update_targets(self, *, when: Tensor | None = None) -> None:
        if self._soft:
            super().update_targets(when=when)

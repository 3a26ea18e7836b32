"""kerasrl's DQN and DDPG, fed and paced from outside. Their losses and updates are inherited."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from kerasrl.agents.algorithm import Batch, Logs
from kerasrl.agents.ddpg import DDPG
from kerasrl.agents.dqn import DQN
from kerasrl.agents.off_policy import OffPolicyAgent
from kerasrl.memory.replay import ReplayBuffer
from kerasrl.networks.outputs import Range
from kerasrl.training import acting, diagnosis


class Learner(OffPolicyAgent):
    """Learns from batches that `draw` supplies.

    Its own replay stays empty, because the memory holds states from before `process_state_batch`, which
    may differ from the networks' input in shape and dtype.

    Args:
        draw: From a batch size to a batch.
        soft_rate: How far targets move in each update. With 0, only `copy_targets` moves them.
    """

    def __init__(self, *, draw: Callable[[int], Batch], soft_rate: float, **kwargs: Any) -> None:
        rate = soft_rate or 1.0
        super().__init__(
            replay=ReplayBuffer(1), updates_per_step=1, target_update_period=1, target_update_rate=rate, **kwargs
        )
        self._draw, self._soft = draw, soft_rate > 0

    @property
    def metric_names(self) -> list[str]:
        return [metric.name for metric in self._runtime.metrics]

    def answer(self, question: str, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """A batch of "action_values" or, for "mode", of actions that no Box has clipped."""
        return np.array(acting.bind(self, question, masked=False)(*inputs)[0])

    def learn(self, step: int) -> dict[str, float]:
        """Runs one update, and returns its logs."""
        self._state.steps = step
        report = self._updates_for(1)(1)
        assert report is not None
        if report.diverged:
            raise FloatingPointError(diagnosis.explain_divergence(self))
        return report.means()

    def copy_targets(self) -> None:
        for target in self._targets:
            target.follow(1.0)

    def sample_batch(self) -> Batch:
        return self._draw(self.batch_size)

    def train_step(self, data: Batch) -> Logs:
        # keras-rl reports each update's own metrics.
        self.reset_metrics()
        return super().train_step(data)

    def update_targets(self, *, when: Any = None) -> None:
        if self._soft:
            super().update_targets(when=when)


class QLearner(Learner, DQN):
    def train_step(self, data: Batch) -> Logs:
        return {"mean_q": ops.mean(self.state_value(data["observation"])), **super().train_step(data)}


class ActorCriticLearner(Learner, DDPG):
    """DDPG whose actions are the actor's outputs as they are, and whose two networks may start at different steps."""

    def __init__(self, *, actor_warmup: int, critic_warmup: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._actor_warmup, self._critic_warmup = actor_warmup, critic_warmup

    def build_networks(self) -> None:
        # DDPG maps this range onto [-1, 1], so nothing is rescaled.
        self._range, self._squashes = Range.of(-1, 1, self._interface.actions.width), False
        self.target_actor = self.add_target(self.actor)
        self._build_critics()

    def minimize(self, optimizer: Any, variables: Sequence[Any], loss_fn: Callable[[], Any], **options: Any) -> Any:
        warmup = self._actor_warmup if optimizer is self.actor_optimizer else self._critic_warmup
        if warmup > min(self._actor_warmup, self._critic_warmup):
            options["when"] = self.steps > warmup
        return super().minimize(optimizer, variables, loss_fn, **options)

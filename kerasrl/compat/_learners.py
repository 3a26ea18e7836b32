"""kerasrl's DQN and DDPG, fed and paced from outside. Their losses and updates are inherited."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from kerasrl._types import Batch, Logs, Nest
from kerasrl.agents.ddpg import DDPG
from kerasrl.agents.dqn import DQN
from kerasrl.agents.paced import PacedAgent
from kerasrl.networks.outputs import Range


class QLearner(PacedAgent, DQN):
    def train_step(self, data: Batch) -> Logs:
        return {"mean_q": ops.mean(self.state_value(data["observation"])), **super().train_step(data)}


class ActorCriticLearner(PacedAgent, DDPG):
    """DDPG whose actions are the actor's outputs as they are, and whose two networks may start at different steps."""

    def __init__(self, *, actor_warmup: int, critic_warmup: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._actor_warmup, self._critic_warmup = actor_warmup, critic_warmup

    def output_range(self, name: str, output: int = 0) -> Range:
        # DDPG maps this range onto [-1, 1], so nothing is rescaled.
        return Range.of(-1, 1, self.action_layout.width) if name == "actor" else super().output_range(name, output)

    def minimize(
        self,
        optimizer: keras.Optimizer,
        variables: Sequence[keras.Variable],
        loss_fn: Callable[[], Nest],
        **options: Any,
    ) -> Nest:
        warmup = self._actor_warmup if optimizer is self.actor_optimizer else self._critic_warmup
        if warmup > min(self._actor_warmup, self._critic_warmup):
            options["when"] = self.steps > warmup
        return super().minimize(optimizer, variables, loss_fn, **options)

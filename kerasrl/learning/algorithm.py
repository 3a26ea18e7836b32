"""An agent as its parts see it: its settings, and the hooks that an algorithm overrides."""

from typing import Any, Protocol

import gymnasium
import keras

from kerasrl._types import Batch, Logs, Nest, Tensor
from kerasrl.experience.replay import ReplayBuffer
from kerasrl.learning.optimizers import Plan
from kerasrl.ops import Distribution


class Algorithm(Protocol):
    """`Agent` documents each of these."""

    observation_space: gymnasium.Space | None
    action_space: gymnasium.Space | None
    gamma: float
    rollout_steps: int
    use_action_mask: bool | str
    trainable: bool
    variables: list[keras.Variable]
    weights: list[keras.Variable]
    layers: list[keras.Layer]
    metrics: list[keras.Metric]

    def default_optimizers(self) -> Plan: ...

    def train_step(self, data: Batch) -> Logs: ...

    def keeps_updating(self, logs: Logs) -> Tensor: ...

    def initial_state(self, batch_size: int) -> Nest: ...

    def policy_step(
        self, observation: Nest, state: Nest, action_mask: Tensor | None, **previous: Any
    ) -> tuple[Distribution, Nest]: ...

    def value_step(self, observation: Nest, state: Nest, action_mask: Tensor | None, **previous: Any) -> Tensor: ...

    def unroll(self, data: Batch, state: Nest) -> tuple[Distribution, Nest]: ...

    def cloning_loss(self, policy: Distribution, action: Tensor) -> Tensor: ...

    def noise_correlation(self) -> float: ...

    def status_logs(self) -> dict[str, float]: ...


class OffPolicyAlgorithm(Algorithm, Protocol):
    replay: ReplayBuffer
    batch_size: int
    warmup_steps: int
    updates_per_step: float
    n_step: int
    window: int

    def prepare_for_logs(self) -> None: ...

    def sample_batch(self) -> Batch: ...

    def prepare_batch(self, data: Batch) -> Batch: ...


class OnPolicyAlgorithm(Algorithm, Protocol):
    learns_from_unrolls: bool
    unroll_length: int
    actor_timeout: float
    sequence_length: int | None
    limits: dict[str, float]

    def prepare_rollout(self, data: Batch) -> Batch: ...

    def plan_minibatches(self, samples: int, steps_per_sample: int) -> tuple[int, int]: ...

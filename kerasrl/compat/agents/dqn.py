"""keras-rl's `rl.agents.dqn`."""

import math
from collections.abc import Sequence

import keras
import numpy as np
from gymnasium import spaces
from keras import ops

from kerasrl import _checks
from kerasrl._types import Nest
from kerasrl.compat._lacking import lacking
from kerasrl.compat._learners import QLearner
from kerasrl.compat._models import StateInputs, check_model
from kerasrl.compat.agents._base import BaseAgent
from kerasrl.compat.core import Processor
from kerasrl.compat.memory import SequentialMemory
from kerasrl.compat.policy import EpsGreedyQPolicy, GreedyQPolicy, Policy

__all__ = ["DQNAgent"]

_check_policy = _checks.instance_of(Policy, "EpsGreedyQPolicy()")


class DQNAgent(BaseAgent):
    """keras-rl's DQN, trained by `kerasrl.DQN`.

    Example:

    ```python
    memory = SequentialMemory(limit=50_000, window_length=1)
    dqn = DQNAgent(model=model, nb_actions=2, memory=memory, target_model_update=1e-2)
    dqn.compile(keras.optimizers.Adam(1e-3), metrics=["mae"])
    dqn.fit(env, nb_steps=50_000)
    ```

    Args:
        model: From a state, `(window_length, *observation.shape)`, to a value for each action.
        policy: Chooses in training, warm-up included. By default, `EpsGreedyQPolicy()`.
        test_policy: Chooses otherwise. By default, `GreedyQPolicy()`.
        enable_double_dqn: Lets the model choose the action that its target values.
        enable_dueling_network: Replaces the model's last layer with a dueling head, in `self.model`.
        dueling_type: What that head subtracts from the advantages: "avg", "max", or for "naive" nothing.
        nb_actions: Required.
        memory: Required.
        gamma: The discount.
        batch_size: Samples in each update.
        nb_steps_warmup: Steps of each `fit` before its first update.
        train_interval: Steps between updates.
        memory_interval: Only 1.
        target_model_update: From 1 up, the steps between copies to the target. Below 1, how far the
            target moves in each update.
        delta_range: An old form of `delta_clip`.
        delta_clip: The error at which the Huber loss turns linear.
        custom_model_objects: Not needed, since the target runs the model's own layers.
        processor: Stands between the environment and the agent.
    """

    def __init__(
        self,
        model: keras.Model,
        policy: Policy | None = None,
        test_policy: Policy | None = None,
        enable_double_dqn: bool = False,
        enable_dueling_network: bool = False,
        dueling_type: str = "avg",
        # These two have defaults only because keras-rl's order puts them after others that do.
        nb_actions: int = None,  # type: ignore[assignment]  # noqa: RUF013
        memory: SequentialMemory = None,  # type: ignore[assignment]
        gamma: float = 0.99,
        batch_size: int = 32,
        nb_steps_warmup: int = 1000,
        train_interval: int = 1,
        memory_interval: int = 1,
        target_model_update: float = 10_000,
        delta_range: Sequence[float] | None = None,
        delta_clip: float = math.inf,
        custom_model_objects: dict[str, object] | None = None,
        *,
        processor: Processor | None = None,
    ) -> None:
        super().__init__(
            nb_actions=nb_actions,
            memory=memory,
            gamma=gamma,
            batch_size=batch_size,
            train_interval=train_interval,
            memory_interval=memory_interval,
            target_model_update=target_model_update,
            delta_range=delta_range,
            delta_clip=delta_clip,
            processor=processor,
        )
        self.nb_steps_warmup = _checks.integer(0)("nb_steps_warmup", nb_steps_warmup)
        self.enable_double_dqn = _checks.flag("enable_double_dqn", enable_double_dqn)
        self.enable_dueling_network = _checks.flag("enable_dueling_network", enable_dueling_network)
        self.dueling_type = _checks.one_of("avg", "max", "naive")("dueling_type", dueling_type)
        check_model("model", model, self.nb_actions)
        self.model = _with_dueling_head(model, dueling_type) if enable_dueling_network else model
        self.policy = EpsGreedyQPolicy() if policy is None else policy
        self.test_policy = GreedyQPolicy() if test_policy is None else test_policy
        self._inputs = StateInputs("model", self.model.inputs, memory.window_length)
        self._actions = spaces.Discrete(self.nb_actions)

    @property
    def policy(self) -> Policy:
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self._policy: Policy = _check_policy("policy", policy)
        policy.attach_to(self)

    @property
    def test_policy(self) -> Policy:
        return self._test_policy

    @test_policy.setter
    def test_policy(self, policy: Policy) -> None:
        self._test_policy: Policy = _check_policy("test_policy", policy)
        policy.attach_to(self)

    @property
    def layers(self) -> list[keras.Layer]:
        return list(self.model.layers)

    def compile(self, optimizer: object, metrics: Sequence[object] = ()) -> None:
        """`metrics` compare the value of each sampled action with its target."""
        options = {"network": self._inputs.adapt(self.model), "double": self.enable_double_dqn}
        self._compile(QLearner, {"optimizer": optimizer}, metrics, action_space=self._actions, **options)

    def compute_q_values(self, state: Nest) -> np.ndarray:
        return self.compute_batch_q_values([state])[0]

    def compute_batch_q_values(self, state_batch: Nest) -> np.ndarray:
        inputs = self._network_inputs(state_batch)
        return self._learner.batch_action_values(inputs)

    def update_target_model_hard(self) -> None:
        self._require_compiled("update_target_model_hard")
        self._learner.copy_targets()

    def _choose(self, state: np.ndarray) -> int:
        policy = self.policy if self.training else self.test_policy
        return policy.select_action(q_values=self.compute_q_values(state))

    def _files(self, path: str) -> dict[str, keras.Model]:
        return {path: self.model}

    def _warmup(self) -> int:
        return self.nb_steps_warmup

    def _loss_and_mean_q(self, logs: dict[str, float]) -> tuple[float, float]:
        return logs["loss"], logs["mean_q"]

    def _metric_sources(self) -> list[Processor | Policy]:
        return [self.policy, *super()._metric_sources()]


def _with_dueling_head(model: keras.Model, kind: str) -> keras.Model:
    # One Dense for the value and the advantages, in that order, so that keras-rl's weight files fit.
    features = model.layers[-2].output if len(model.layers) > 1 else model.inputs[0]
    joint = keras.layers.Dense(model.outputs[0].shape[-1] + 1)(features)
    value, advantages = joint[:, :1], joint[:, 1:]
    if kind != "naive":
        advantages = advantages - (ops.mean if kind == "avg" else ops.max)(advantages, axis=1, keepdims=True)
    return keras.Model(model.inputs[0] if isinstance(model, keras.Sequential) else model.input, value + advantages)


ADVICE = dict.fromkeys(("NAFAgent", "ContinuousDQNAgent"), "For continuous actions, use DDPGAgent or kerasrl.SAC.")

__getattr__ = lacking(__name__, **ADVICE, AbstractDQNAgent="To change the algorithm, subclass kerasrl.DQN.")

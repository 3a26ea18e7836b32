"""keras-rl's `rl.agents.ddpg`."""

import math
import os
from collections.abc import Sequence

import keras
import numpy as np
from gymnasium import spaces

from kerasrl import _checks
from kerasrl._types import Nest
from kerasrl.compat._learners import ActorCriticLearner
from kerasrl.compat._models import StateInputs, check_model
from kerasrl.compat.agents._base import BaseAgent
from kerasrl.compat.core import Processor
from kerasrl.compat.memory import SequentialMemory
from kerasrl.compat.random import RandomProcess

__all__ = ["DDPGAgent"]


class DDPGAgent(BaseAgent):
    """keras-rl's DDPG, trained by `kerasrl.DDPG`.

    The action is the actor's output plus noise. Unlike `kerasrl.DDPG`, this neither scales nor clips it to
    the action space. Its weights are two files, with `_actor` and `_critic` before the suffix.

    Args:
        nb_actions: The length of an action.
        actor: From a state, `(window_length, *observation.shape)`, to the action.
        critic: From an action and a state, in any order, to a value.
        critic_action_input: The `keras.Input` through which the critic takes the action.
        nb_steps_warmup_critic: Steps of each `fit` before the critic's first update.
        nb_steps_warmup_actor: Likewise, for the actor.
        random_process: The noise in training. Without one, the agent does not explore.

    See `DQNAgent` for the other arguments.
    """

    def __init__(
        self,
        nb_actions: int,
        actor: keras.Model,
        critic: keras.Model,
        critic_action_input: keras.KerasTensor,
        memory: SequentialMemory,
        gamma: float = 0.99,
        batch_size: int = 32,
        nb_steps_warmup_critic: int = 1000,
        nb_steps_warmup_actor: int = 1000,
        train_interval: int = 1,
        memory_interval: int = 1,
        delta_range: Sequence[float] | None = None,
        delta_clip: float = math.inf,
        random_process: RandomProcess | None = None,
        custom_model_objects: dict[str, object] | None = None,
        target_model_update: float = 0.001,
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
        self.nb_steps_warmup_critic = _checks.integer(0)("nb_steps_warmup_critic", nb_steps_warmup_critic)
        self.nb_steps_warmup_actor = _checks.integer(0)("nb_steps_warmup_actor", nb_steps_warmup_actor)
        self.actor, self.critic = check_model("actor", actor, self.nb_actions), check_model("critic", critic, 1)
        self.critic_action_input, self.random_process = critic_action_input, random_process
        self._inputs = StateInputs("actor", actor.inputs, memory.window_length)
        self._actions = spaces.Box(-np.inf, np.inf, (self.nb_actions,))
        self._check_critic_inputs()

    @property
    def layers(self) -> list[keras.Layer]:
        return [*self.actor.layers, *self.critic.layers]

    def compile(self, optimizer: object, metrics: Sequence[object] = ()) -> None:
        """`optimizer` is one for both networks, or `[actor's, critic's]`. `metrics` are the critic's."""
        optimizers = {"optimizer": optimizer}
        if isinstance(optimizer, list | tuple):
            if len(optimizer) != 2:
                raise ValueError(f"Expected one `optimizer`, or [actor's, critic's]. Received {len(optimizer)}.")
            optimizers = {"actor_optimizer": optimizer[0], "critic_optimizer": optimizer[1]}
        if any(isinstance(metric, list | tuple) for metric in metrics or ()):
            raise ValueError(f"Expected `metrics` to be one flat list, for the critic. Received: {metrics}.")
        self._compile(
            ActorCriticLearner,
            optimizers,
            metrics,
            actor=self._inputs.adapt(self.actor),
            critic=self._inputs.adapt(self.critic, self.critic_action_input),
            actor_warmup=self.nb_steps_warmup_actor,
            critic_warmup=self.nb_steps_warmup_critic,
            # DDPG asks for bounds, but this learner applies them to nothing.
            action_space=spaces.Box(-1, 1, (self.nb_actions,)),
        )

    def select_action(self, state: Nest) -> np.ndarray:
        inputs = self._network_inputs([state])
        action = self._learner.batch_actions(inputs)[0]
        if self.training and self.random_process is not None:
            noise = self.random_process.sample()
            if np.shape(noise) != action.shape:
                raise ValueError(
                    f"Expected `random_process` to give noise of shape {action.shape}. Received: {np.shape(noise)}. "
                    f"Make it with `size={self.nb_actions}`."
                )
            action += noise
        return action

    def reset_states(self) -> None:
        super().reset_states()
        if self.random_process is not None:
            self.random_process.reset_states()

    def update_target_models_hard(self) -> None:
        self._require_compiled("update_target_models_hard")
        self._learner.copy_targets()

    def _check_critic_inputs(self) -> None:
        inputs, action = self.critic.inputs, self.critic_action_input
        states = [tensor for tensor in inputs if tensor is not action]
        if len(states) == len(inputs) or tuple(action.shape[1:]) != (self.nb_actions,):
            raise ValueError(
                f"Expected `critic_action_input` to be one of the critic's inputs, of shape ({self.nb_actions},). "
                f"Received: {action}."
            )
        if (shapes := StateInputs("critic", states, self.memory.window_length).shapes) != self._inputs.shapes:
            raise ValueError(
                f"Expected `critic` to take the state as `actor` does, {self._inputs.shapes}. Received: {shapes}."
            )

    def _choose(self, state: np.ndarray) -> np.ndarray:
        return self.select_action(state)

    def _files(self, path: str) -> dict[str, keras.Model]:
        stem, suffix = os.path.splitext(path)
        return {f"{stem}_actor{suffix}": self.actor, f"{stem}_critic{suffix}": self.critic}

    def _warmup(self) -> int:
        return min(self.nb_steps_warmup_actor, self.nb_steps_warmup_critic)

    def _loss_and_mean_q(self, logs: dict[str, float]) -> tuple[float, float] | None:
        return (logs["critic_loss"], logs["q_value"]) if self.step > self.nb_steps_warmup_critic else None

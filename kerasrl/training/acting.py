"""Running an agent's policy on raw frames."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasrl import backend
from kerasrl.envs.interface import Frame
from kerasrl.envs.pool import ALL, Ids
from kerasrl.training.updates import choose_jit


def answer(agent: keras.Model, question: str, frame: list[Any], noise: Any = None, state: Any = None) -> list[Any]:
    """Tensors that answer `question` about a frame. For actions, a recurrent agent's next state follows."""
    leaves, mask = agent._interface.split(frame)
    observation = agent._coder.encode(leaves)
    options = {name: value for name, value in (("action_mask", mask), ("state", state)) if value is not None}
    if question == "state_value":
        return [agent.state_value(observation, **options)]
    if question == "value":
        return [agent._in_reward_units(agent.state_value(observation, **options))]
    policy, next_state = agent._policy_and_state(observation, options)
    if question == "probabilities":
        return [policy.probabilities()]
    if question == "action_values":
        if not hasattr(policy, "values"):
            raise ValueError(f"{type(agent).__name__} has no value for each action, as DQN has. Use `value`.")
        values = agent._in_reward_units(policy.values)
        return [values if policy.legal is None else keras.ops.where(policy.legal, values, -np.inf)]
    action = policy.mode() if question == "mode" else agent._bound_action(policy.sample(noise))
    extras = [policy.log_prob(action)] if question == "sample_with_log_prob" else []
    return [action, *extras] if state is None else [action, *extras, next_state]


def bind(agent: keras.Model, question: str, masked: bool) -> Callable[..., list[np.ndarray]]:
    """`answer` as a function of arrays, good until the agent changes.

    It takes the frame's arrays, then noise if it samples, then the state if the agent is recurrent.
    """
    functions = agent._runtime.functions
    if (question, masked) not in functions:
        frame = agent._interface.zeros((1,), masked)
        widths = {"noise": question.startswith("sample") and agent._interface.actions.noise_width}
        widths["state"] = agent._state_size
        names = [name for name, width in widths.items() if width]

        def traced(scalars: Any, *batches: Any) -> list[Any]:
            with agent._tracing(scalars):
                return answer(agent, question, list(batches[: len(frame)]), **dict(zip(names, batches[len(frame) :])))

        example = [agent._scalars(), *frame, *(np.zeros((1, widths[name]), np.float32) for name in names)]
        options = choose_jit(agent), agent.run_eagerly
        functions[question, masked] = backend.Inference(traced, example, agent.variables, *options)
    return functions[question, masked].bind(agent._scalars())


class Explorer:
    """Chooses actions for several environments, and keeps each one's recurrent state and noise.

    Attributes:
        state: Each environment's recurrent state after its last action, or None.
        log_prob: Of the last actions, if `refresh` asked for it.
    """

    def __init__(self, agent: keras.Model, width: int, rng: np.random.Generator) -> None:
        self._agent, self._actions, self.rng = agent, agent._interface.actions, rng
        self.state = np.zeros((width, agent._state_size), np.float32) if agent._state_size else None
        self._drift = np.zeros((width, self._actions.noise_width), np.float32)

    def refresh(self, question: str, masked: bool, rows: int) -> None:
        """Takes the agent's present weights and schedules, for about `rows` actions."""
        agent = self._agent
        self._samples, self._masked, self._rows = question != "mode", masked, rows
        self._with_log_prob = question == "sample_with_log_prob"
        self._policy = None if self._samples and agent._warming_up() else bind(agent, question, masked)
        self._memory = agent._noise_memory()
        self._noise, self._drawn = self._drift[:0], 0

    def choose(self, frame: Frame, ids: Ids = ALL) -> np.ndarray:
        if self._policy is None:
            return self._actions.random(self.rng, len(frame[0]), frame[-1] if self._masked else None)
        if self._samples:
            frame = [*frame, self._next_noise(len(frame[0]), ids)]
        if self.state is None:
            outputs = self._policy(*frame)
        else:
            outputs = self._policy(*frame, self.state[ids])
            self.state[ids] = outputs[-1]
        if self._with_log_prob:
            self.log_prob = outputs[1]
        return outputs[0]

    def start_episode(self, index: Any) -> None:
        if self.state is not None:
            self.state[index] = 0
        self._drift[index] = 0

    def _next_noise(self, rows: int, ids: Ids) -> np.ndarray:
        if self._drawn + rows > len(self._noise):
            self._noise, self._drawn = self._actions.noise(self.rng, (max(self._rows, rows),)), 0
        self._drawn += rows
        noise = self._noise[self._drawn - rows : self._drawn]
        if self._memory:
            noise = self._drift[ids] = self._memory * self._drift[ids] + noise
        return noise

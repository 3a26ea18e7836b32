"""One copy of a `TensorEnv`, as a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np

from kerasrl._types import Nest
from kerasrl.envs.tensor.tensor_pool import TensorPool
from kerasrl.spaces.observations import Observation


class SingleEnv(gymnasium.Env):
    """Any mask is in `info["action_mask"]`."""

    def __init__(self, env: object) -> None:
        self._pool = TensorPool(env, 1, None, restarts=False)
        self.observation_space = self._pool.spec.observations.space
        self.action_space = self._pool.spec.actions.space
        self._started = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, dict[str, Any]]:
        super().reset(seed=seed)
        frame, self._started = self._pool.reset(int(self.np_random.integers(2**31))).observation, True
        return self._observation(frame), self._mask(frame)

    def step(self, action: Nest) -> tuple[Nest, float, bool, bool, dict[str, Any]]:
        if not self._started:
            raise gymnasium.error.ResetNeeded("Call `reset` before `step`.")
        actions = self._pool.spec.actions
        batch = {
            path: np.asarray(value, actions.leaves[path].space.dtype).reshape(1, *actions.leaves[path].space.shape)
            for path, value in actions.flatten(action).items()
        }
        step = self._pool.step(actions.unstack(actions.nest(batch)))
        terminated = any(end.terminated for end in step.ends)
        truncated, info = bool(step.ends) and not terminated, step.info(0) | self._mask(step.observation)
        return self._observation(step.observation), float(step.reward[0]), terminated, truncated, info

    def _observation(self, frame: Observation) -> Nest:
        layout = self._pool.spec.observations
        return layout.nest(
            [np.array(array[0], leaf.space.dtype)[()] for leaf, array in zip(layout.leaves, frame.leaves)]
        )

    def _mask(self, frame: Observation) -> dict[str, Any]:
        return {} if frame.mask is None else {"action_mask": frame.mask[0].astype(np.int8)}

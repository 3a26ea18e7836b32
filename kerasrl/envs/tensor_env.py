"""The base class of environments that are compiled together with the learner."""

import gymnasium

from kerasrl._types import Nest, Tensor
from kerasrl.envs.environment import jax_kind


class TensorEnv:
    """Many copies of an environment, as pure functions of tensors in `keras.ops`.

    All that changes lives in `state`: any nest of tensors with a row for each copy. The library resets ended
    episodes, applies the time limit, and keeps their final observations. For masks, also define
    `action_mask(state)`, which returns a row of flags for each copy.

    Example:

    ```python
    class Walk(kerasrl.envs.TensorEnv):
        observation_space = gymnasium.spaces.Box(-100, 100, (1,))
        action_space = gymnasium.spaces.Discrete(2)
        max_episode_steps = 50

        def reset(self, batch_size, seed):
            return keras.random.uniform((batch_size, 1), -5, 5, seed=seed)

        def step(self, state, action, seed):
            state += keras.ops.cast(2 * action[:, None] - 1, "float32")
            distance = keras.ops.abs(state[:, 0])
            return state, -distance, distance < 0.5, {}

        def observe(self, state):
            return state

    agent.fit(Walk(), steps=1_000_000, num_envs=256)
    ```

    Attributes:
        observation_space: Of one copy.
        action_space: Likewise.
        max_episode_steps: Truncates longer episodes. None lets them run on.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    max_episode_steps: int | None = None

    def reset(self, batch_size: int, seed: object) -> Nest:
        """The first state of `batch_size` episodes. Pass `seed` to every draw from `keras.random`."""
        raise NotImplementedError(f"{type(self).__name__} must override `reset`.")

    def step(self, state: Nest, action: Tensor, seed: object) -> tuple[Nest, Tensor, Tensor, dict[str, Tensor]]:
        """The next state, the reward, whether the episode terminated, and a dict of further tensors."""
        raise NotImplementedError(f"{type(self).__name__} must override `step`.")

    def observe(self, state: Nest) -> Nest:
        """A batch of members of `observation_space`."""
        raise NotImplementedError(f"{type(self).__name__} must override `observe`.")

    def as_gymnasium(self) -> gymnasium.Env:
        """One copy, for code that expects an ordinary environment."""
        from kerasrl.envs.tensor.single import SingleEnv

        return SingleEnv(self)


def is_tensor_env(env: object) -> bool:
    """Whether `env` is a `TensorEnv`, or by its methods one of JAX's kinds."""
    return isinstance(env, TensorEnv) or jax_kind(env) is not None

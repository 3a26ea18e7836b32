"""Gymnasium's `FuncEnv`, gymnax and Brax, each as a `TensorEnv`. None of them is imported."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from gymnasium import spaces

from kerasrl import backend
from kerasrl._types import Nest, Tensor
from kerasrl.envs.tensor_env import TensorEnv, jax_kind

# The library does their jobs, and they would lose the final observation.
_BRAX_TRAINING_WRAPPERS = ("AutoResetWrapper", "VmapWrapper", "EpisodeWrapper")


class _Result(NamedTuple):
    state: Nest
    observation: Nest
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Mapping[str, Nest]


class JaxEnv(TensorEnv):
    """Runs an environment that is written for one copy on many. Its state says when it truncates an episode."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self._copies = backend.copies(self._reset_one, self._step_one)

    def reset(self, batch_size: int, seed: keras.random.SeedGenerator) -> Nest:
        state, observation = self._copies.reset(batch_size, seed)
        return {"own": state, "observation": self._cast(observation), "truncated": np.zeros(batch_size, bool)}

    def step(
        self, state: Nest, action: Tensor, seed: keras.random.SeedGenerator
    ) -> tuple[Nest, Tensor, Tensor, dict[str, Tensor]]:
        result = _Result(*self._copies.step(state["own"], action, seed))
        state = {"own": result.state, "observation": self._cast(result.observation), "truncated": result.truncated}
        info = {key: value for key, value in result.info.items() if keras.ops.is_tensor(value)}
        return state, result.reward, result.terminated, info

    def observe(self, state: Nest) -> Nest:
        return state["observation"]

    def _reset_one(self, key: Tensor) -> tuple[Nest, Nest]:
        """The state and the observation."""
        raise NotImplementedError

    def _step_one(self, key: Tensor, state: Nest, action: Tensor) -> _Result:
        raise NotImplementedError

    def _cast(self, observation: Nest, space: spaces.Space | None = None) -> Nest:
        """These libraries are loose about dtypes."""
        space = self.observation_space if space is None else space
        if isinstance(space, spaces.Dict):
            return {key: self._cast(observation[key], child) for key, child in space.spaces.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(self._cast, observation, space.spaces))
        return keras.ops.cast(observation, "float32" if np.dtype(space.dtype).kind == "f" else "int32")


class _FuncEnv(JaxEnv):
    """It has no time limit of its own."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def _reset_one(self, key: Tensor) -> tuple[Nest, Nest]:
        state = self.env.initial(key, *self._params())
        return state, self.env.observation(state, key, *self._params())

    def _step_one(self, key: Tensor, state: Nest, action: Tensor) -> _Result:
        # One key for all four, as in Gymnasium's own wrapper.
        env, params = self.env, self._params()
        following = env.transition(state, action, key, *params)
        return _Result(
            state=following,
            observation=env.observation(following, key, *params),
            reward=env.reward(state, action, following, key, *params),
            terminated=env.terminal(following, key, *params),
            truncated=False,
            info=env.transition_info(state, action, following, *params) if hasattr(env, "transition_info") else {},
        )

    def _params(self) -> tuple[object, ...]:
        params = getattr(self.env, "default_params", None)
        return () if params is None else (params,)


class _Gymnax(JaxEnv):
    def __init__(self, env: Any) -> None:
        env, self.params = env if isinstance(env, tuple) else (env, env.default_params)
        super().__init__(env)
        self.observation_space = _from_gymnax(env.observation_space(self.params))
        self.action_space = _from_gymnax(env.action_space(self.params))

    def _reset_one(self, key: Tensor) -> tuple[Nest, Nest]:
        observation, state = self.env.reset(key, self.params)
        return state, observation

    def _step_one(self, key: Tensor, state: Nest, action: Tensor) -> _Result:
        env, params = self.env, self.params
        if not hasattr(type(env), "step_env"):
            # A wrapper, which `step_env` would go around.
            _, state, reward, *flags, info = env.step(key, state, action, params)
            if len(flags) != 2:
                raise TypeError("A gymnax wrapper from before 1.0 loses the final observation. Pass what it wraps.")
            return _Result(state, info["final_observation"], reward, flags[0], flags[1], info)
        observation, state, reward, done, info = env.step_env(key, state, action, params)
        if hasattr(env, "is_truncated"):
            return _Result(state, observation, reward, done, env.is_truncated(state, params), info)
        # Before 1.0, `done` is also true at the time limit.
        truncated = state.time >= params.max_steps_in_episode
        return _Result(state, observation, reward, done & ~truncated, truncated, info)


class _Brax(JaxEnv):
    def __init__(self, env: Any) -> None:
        while type(env).__name__ in _BRAX_TRAINING_WRAPPERS:
            if vars(env).get("action_repeat", 1) != 1:
                raise ValueError("Brax's `action_repeat` is not supported. Pass `n_frames` to the environment.")
            self.max_episode_steps, env = vars(env).get("episode_length", self.max_episode_steps), env.env
        inner = env
        while (inner := vars(inner).get("env")) is not None:
            if type(inner).__name__ in _BRAX_TRAINING_WRAPPERS:
                raise ValueError(
                    f"Brax's {type(inner).__name__} is inside another wrapper, where it loses final observations. "
                    "Wrap `brax.envs.get_environment(name)` instead, and pass `max_episode_steps`."
                )
        super().__init__(env)
        # Not `observation_size`, which runs the physics and ignores wrappers.
        shapes = self._copies.observation_shapes()
        boxes = keras.tree.map_structure(lambda part: spaces.Box(-np.inf, np.inf, part.shape), shapes)
        self.observation_space = spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
        self.action_space = spaces.Box(-1, 1, (env.action_size,))

    def _reset_one(self, key: Tensor) -> tuple[Nest, Nest]:
        state = self.env.reset(key)
        return state, state.obs

    def _step_one(self, key: Tensor, state: Nest, action: Tensor) -> _Result:
        state = self.env.step(state, action)
        return _Result(state, state.obs, state.reward, state.done, False, dict(state.metrics))


def as_tensor_env(env: object) -> TensorEnv:
    if isinstance(env, TensorEnv):
        return env
    kind = jax_kind(env)
    if keras.backend.backend() != "jax":
        raise ValueError(f"A {kind} environment needs the JAX backend. Set KERAS_BACKEND=jax before you import Keras.")
    return {"FuncEnv": _FuncEnv, "gymnax": _Gymnax, "Brax": _Brax}[str(kind)](env)


def _from_gymnax(space: Any) -> spaces.Space:
    if hasattr(space, "spaces"):
        if isinstance(space.spaces, Mapping):
            return spaces.Dict({key: _from_gymnax(child) for key, child in space.spaces.items()})
        return spaces.Tuple(map(_from_gymnax, space.spaces))
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
    low, high = (np.broadcast_to(np.asarray(bound, np.float32), shape) for bound in (space.low, space.high))
    return spaces.Box(low, high, shape, np.float32)

"""Gymnasium's `FuncEnv`, gymnax and Brax, each as a `TensorEnv`. None of them is imported."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from gymnasium import spaces

from kerasrl import backend
from kerasrl._types import Nest, Tensor
from kerasrl.envs.environment import jax_kind

# The library does their jobs, and they would lose the final observation.
_BRAX_TRAINING_WRAPPERS = ("AutoResetWrapper", "VmapWrapper", "EpisodeWrapper")
# What gymnax and Craftax call the time limit in their parameters, and the steps so far in their states.
_TIME_LIMITS = {"max_steps_in_episode": "time", "max_timesteps": "timestep"}


class _Result(NamedTuple):
    state: Nest
    observation: Nest
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Mapping[str, Nest]


class JaxEnv:
    """Runs an environment that is written for one copy on many. Its state says when it truncates an episode."""

    observation_space: spaces.Space
    action_space: spaces.Space
    max_episode_steps: int | None = None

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


class _WithoutResets:
    """A gymnax environment whose `step` gives an episode's final observation, so that its wrappers see that too."""

    def __init__(self, env: Any) -> None:
        overriders = [base for base in type(env).__mro__ if "step" in vars(base)][:-1]
        # gymnax's own do it only to keep statistics across resets.
        if any(not base.__module__.startswith("gymnax.") for base in overriders):
            raise TypeError(
                f"{type(env).__name__} overrides `step`, which resets ended episodes and so cannot be used. Move "
                "that code into `step_env`, or into a wrapper."
            )
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, key: Tensor, state: Nest, action: Tensor, params: Any = None) -> tuple[Nest, ...]:
        params = self._env.default_params if params is None else params
        observation, state, reward, terminated, info = self._env.step_env(key, state, action, params)
        if hasattr(self._env, "is_truncated"):
            truncated = self._env.is_truncated(state, params)
        else:
            # In Craftax, and in gymnax before 1.0, `done` is also true at the time limit.
            limit = _limit_name(params)
            truncated = getattr(state, _TIME_LIMITS[limit]) >= getattr(params, limit)
            terminated = terminated & ~truncated
        info = {**info, "terminated": terminated, "truncated": truncated, "final_observation": observation}
        return observation, state, reward, terminated, truncated, info


def _without_resets(env: Any) -> Any:
    """The same wrappers, copied, around `_WithoutResets`."""
    if hasattr(type(env), "step_env"):
        return _WithoutResets(env)
    inner = [name for name, value in vars(env).items() if jax_kind(value) == "gymnax"]
    if len(inner) != 1 or not hasattr(env, "is_truncated"):
        raise TypeError(
            f"{type(env).__name__} would lose the final observation. Only wrappers of one environment of gymnax 1.0 "
            "or later keep it. Pass what it wraps."
        )
    wrapper = object.__new__(type(env))
    vars(wrapper).update(vars(env), **{inner[0]: _without_resets(vars(env)[inner[0]])})
    return wrapper


def _limit_name(params: Any) -> str:
    for name in _TIME_LIMITS:
        if hasattr(params, name):
            return name
    raise TypeError(
        f"{type(params).__name__} has no `max_steps_in_episode`, so the time limit cannot be told from other ends, "
        "nor changed. Add it, with the steps so far in `state.time`."
    )


class _Gymnax(JaxEnv):
    def __init__(self, env: Any, max_steps: int | None) -> None:
        env, self.params = env if isinstance(env, tuple) else (env, env.default_params)
        if max_steps:
            self.params = self.params.replace(**{_limit_name(self.params): max_steps})
        self._stepper = _without_resets(env)
        super().__init__(env)
        self.observation_space = _from_gymnax(env.observation_space(self.params))
        self.action_space = _from_gymnax(env.action_space(self.params))

    def _reset_one(self, key: Tensor) -> tuple[Nest, Nest]:
        observation, state = self.env.reset(key, self.params)
        return state, observation

    def _step_one(self, key: Tensor, state: Nest, action: Tensor) -> _Result:
        observation, state, reward, terminated, truncated, info = self._stepper.step(key, state, action, self.params)
        own = {key: value for key, value in info.items() if key != "final_observation"}
        return _Result(state, observation, reward, terminated, truncated, own)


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


def as_tensor_env(env: object, max_steps: int | None) -> Any:
    """A `TensorEnv` as it is, and the other kinds with the same methods."""
    if isinstance(env, JaxEnv) or hasattr(env, "as_gymnasium"):
        return env
    kind = jax_kind(env)
    if keras.backend.backend() != "jax":
        raise ValueError(f"A {kind} environment needs the JAX backend. Set KERAS_BACKEND=jax before you import Keras.")
    if kind == "gymnax":
        return _Gymnax(env, max_steps)
    return _FuncEnv(env) if kind == "FuncEnv" else _Brax(env)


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

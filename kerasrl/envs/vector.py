"""A user's vector environment, in any of the three autoreset modes."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from kerasrl.envs.interface import Frame, Interface, as_rewards
from kerasrl.envs.observations import BadValue
from kerasrl.envs.pool import End, Pool, Step, missing_mask


class _CopiesFinal(gymnasium.Wrapper):
    """Same-step autoreset keeps the final observation by reference, where an in-place `reset` would change it."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return (copy.deepcopy(result[0]), *result[1:]) if result[2] or result[3] else result


class VectorPool(Pool):
    def __init__(self, env: Any, interface: Interface, max_steps: int | None, owned: bool) -> None:
        self.env, self.interface, self.num_envs = env, interface, vector_size(env)
        self.time_limited = bool(max_steps)
        self._max_steps, self._owned = max_steps, owned
        self._base = getattr(env, "unwrapped", env)
        # Vector environments of one id share their metadata, so the attribute is the better witness.
        mode = getattr(self._base, "autoreset_mode", None) or getattr(env, "metadata", {}).get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._of_singles = isinstance(self._base, SyncVectorEnv | AsyncVectorEnv)
        if max_steps and not self._of_singles and self._mode is not AutoresetMode.DISABLED:
            raise ValueError(
                f"`max_episode_steps` must reset single environments, which {type(self._base).__name__} "
                "cannot do. Give the limit to the vector environment when you make it."
            )

        self._singles: list[Any] = []
        if isinstance(self._base, SyncVectorEnv) and self._mode is AutoresetMode.SAME_STEP:
            self._singles, self._base.envs = self._base.envs, list(map(_CopiesFinal, self._base.envs))
        # Ends in a row whose final observation was the next episode's first.
        self._echoes = 0

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> Frame:
        observation, info = self.env.reset(seed=seed)
        has_method = self._of_singles and all(self._base.call("has_wrapper_attr", "action_masks"))
        self._source = self._mask_source("action_mask" in info, has_method or hasattr(self._base, "action_masks"))
        self._lengths = np.zeros(self.num_envs, int)
        self._resetting: np.ndarray | None = None
        frame = self._frame(observation, info, np.ones(self.num_envs, bool))
        self.interface.check(frame)
        return frame

    def step(self, actions: np.ndarray) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(actions)
        if self._unmasked and "action_mask" in info:
            raise missing_mask(0, " from `reset`")
        valid = None if self._resetting is None else ~self._resetting
        reward = as_rewards(reward if valid is None else np.where(valid, np.ravel(reward), 0), self.num_envs)
        terminated = np.array(terminated, bool)
        ended = by_env = np.logical_or(terminated, truncated)
        if self._max_steps:
            self._lengths += 1 if valid is None else valid
            ended = by_env | (self._lengths >= self._max_steps)
            self._lengths[ended] = 0
        same_step = self._mode is AutoresetMode.SAME_STEP
        live = ~(ended & ~by_env) if same_step else ~ended
        frame = self._frame(observation, info, live)
        self.interface.check(frame, live)

        ends = []
        for row in np.flatnonzero(ended).tolist():
            if same_step and by_env[row]:
                final, final_info = self._final(info, row)
                if isinstance(self._base, AsyncVectorEnv):
                    self._watch_for_echoes(final, frame, row)
            else:
                final, final_info = [array[row : row + 1].copy() for array in frame], _row_info(info, row)
            ends.append(End(row, bool(terminated[row]), final, final_info))

        self._resetting = by_env if ends and self._mode is AutoresetMode.NEXT_STEP else None
        if ends and (manual := ended if self._mode is AutoresetMode.DISABLED else ended & ~by_env).any():
            frame = [array.copy() for array in frame]
            first, first_info = self.env.reset(options={"reset_mask": manual.copy()})
            fresh = self._frame(first, first_info, manual)
            self.interface.check(fresh, manual)
            for array, new in zip(frame, fresh):
                array[manual] = new[manual]
        return Step(frame, reward, ends, lambda row: _row_info(info, row), valid)

    def close(self) -> None:
        if self._singles:
            self._base.envs = self._singles
        if self._owned:
            self.env.close()

    def _watch_for_echoes(self, final: Frame, frame: Frame, row: int) -> None:
        echo = all(np.array_equal(last[0], first[row]) for last, first in zip(final, frame))
        self._echoes = self._echoes + 1 if echo else 0
        if self._echoes == 10:
            warnings.warn(
                "Ten episodes in a row ended on the observation that the next began with. If your environment "
                "changes its observation in place, AsyncVectorEnv is losing the final one: return a copy.",
                stacklevel=2,
            )

    def _frame(self, observation: Any, info: Mapping[str, Any], live: np.ndarray) -> Frame:
        mask = None
        if self._source == "observation":
            mask = observation["action_mask"]
        elif self._source == "method":
            mask = self._base.call("action_masks") if self._of_singles else self._base.action_masks()
            mask = [self.interface.actions.convert_mask(row) for row in mask]
        elif self._source == "info":
            given = info.get("_action_mask", np.full(self.num_envs, "action_mask" in info))
            if (live & ~given).any():
                raise missing_mask(int((live & ~given).argmax()))
            mask = np.ones((self.num_envs, self.interface.actions.width), bool)
            for row in np.flatnonzero(given):
                mask[row] = self.interface.actions.convert_mask(info["action_mask"][row])
        return self.interface.frame(observation, mask, self.num_envs)

    def _final(self, info: Mapping[str, Any], row: int) -> tuple[Frame, dict[str, Any]]:
        """The last frame and info of an episode that the environment reset in the same step."""
        if "final_obs" not in info:
            fix = "A vector environment that resets in the same step must give it."
            raise BadValue('no info["final_obs"] at the end of an episode', fix, row)
        observation, final_info = info["final_obs"][row], _row_info(info.get("final_info", info), row)
        mask = None
        if self.masked:
            source = observation if self._source == "observation" else final_info
            mask = source.get("action_mask", np.ones(self.interface.actions.width, bool))
        try:
            frame = [array.copy() for array in self.interface.frame(observation, mask)]
            self.interface.check(frame, live=False)
        except BadValue as error:
            error.row = row
            raise
        return frame, final_info


def vector_size(env: Any) -> int:
    """How many environments `env` holds, or 0 if it is a single one."""
    return int(env.num_envs) if hasattr(env, "single_action_space") else 0


def _row_info(info: Mapping[str, Any], row: int) -> dict[str, Any]:
    """One environment's part of a vector info, where `_key` says who gave `key`."""
    return {
        key: _row_info(value, row) if isinstance(value, Mapping) else value[row]
        for key, value in info.items()
        if not (str(key).startswith("_") and key[1:] in info)
        and (f"_{key}" not in info or info[f"_{key}"][row])
        and (isinstance(value, Mapping) or (isinstance(value, np.ndarray) and value.ndim and len(value) > row))
    }

"""A user's vector environment, in any of the three autoreset modes."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import TransformAction, TransformObservation

from kerasrl.envs import vector_infos
from kerasrl.envs.access import EnvCall, run_here
from kerasrl.envs.environment import Env, Info, layers, vector_size
from kerasrl.envs.masks import missing_mask, read_masks, remote_stand_in
from kerasrl.envs.pool import End, ObjectPool, TimeStep
from kerasrl.envs.space_watch import SpaceWatch, spaces_of
from kerasrl.spaces.actions import copy_of
from kerasrl.spaces.observations import BadValue, Observation, aligned, equal
from kerasrl.spaces.spec import Spec, as_rewards

# Asking the members for their spaces is slow, so it follows only the first few autoresets, and then one in so many.
_FIRST_CHECKS, _CHECK_PERIOD = 8, 64
_MOST_ECHOES = 10


class _CopiesFinal(gymnasium.Wrapper):
    """Same-step autoreset keeps the final observation by reference, where an in-place `reset` would change it."""

    def step(self, action: object) -> Any:
        result = self.env.step(action)
        return (copy.deepcopy(result[0]), *result[1:]) if result[2] or result[3] else result


class VectorPool(ObjectPool):
    def __init__(self, env: Env, spec: Spec, max_steps: int | None, owned: bool) -> None:
        self.env, self.num_envs = env, vector_size(env)
        self.time_limited, self._max_steps = bool(max_steps), max_steps
        self._base = base = getattr(env, "unwrapped", env)
        # Vector environments of one id share their metadata, so the attribute is the better witness.
        mode = getattr(base, "autoreset_mode", None) or getattr(env, "metadata", {}).get("autoreset_mode")
        # Where none is declared, the first episode's end settles it.
        self._mode = AutoresetMode(mode) if mode else None
        # Only these give access to their members.
        self._stock = base if isinstance(base, SyncVectorEnv | AsyncVectorEnv) else None
        if max_steps and self._stock is None and self._mode is not AutoresetMode.DISABLED:
            raise ValueError(
                f"`max_episode_steps` must reset single environments, which {type(base).__name__} "
                "cannot do. Give the limit to the vector environment when you make it."
            )
        if stale := _stale_single_space(env):
            raise ValueError(stale)
        self._watch = SpaceWatch(*spaces_of(env, "single_"), spec)
        self._member_watches = [SpaceWatch(*spaces) for spaces in self._member_spaces()]
        super().__init__([env], spec, owned)

        self._singles: list[gymnasium.Env] = []
        if isinstance(base, SyncVectorEnv) and self._mode is AutoresetMode.SAME_STEP:
            self._singles, base.envs = base.envs, list(map(_CopiesFinal, base.envs))
        # Truncations whose final observation was the next episode's first, or None once one was not.
        self._echoes: int | None = 0 if isinstance(base, AsyncVectorEnv) else None
        self._acted_on: Observation | None = None
        self._autoresets = 0

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> TimeStep:
        self._take_turn(seed)
        observation, info = self._reset(seed=seed)
        self._check_spaces()
        has_method = self._stock is not None and all(self._stock.call("has_wrapper_attr", "action_masks"))
        self._source = self._mask_source("action_mask" in info, has_method or hasattr(self._base, "action_masks"))
        self._look_for_unread_mask(self.env, info, self.num_envs)
        if self._unmasked and isinstance(self._stock, AsyncVectorEnv):
            self._look_for_unread_mask(remote_stand_in(self._stock), {})
        self._lengths = np.zeros(self.num_envs, int)
        self._resetting: np.ndarray | None = None
        frame = self._frame(observation, info, np.ones(self.num_envs, bool))
        self.spec.check(frame)
        return TimeStep.first(self._remembered(frame))

    def step(self, actions: np.ndarray) -> TimeStep:
        if self._lease.disturbed:
            return self._start_over()
        with self._blaming_spaces():
            observation, reward, terminated, truncated, info = self.env.step(self.spec.actions.stack(copy_of(actions)))
        info = vector_infos.as_dict(info)
        if self._unmasked and (self._first_step or not self._seen_keys.issuperset(info)):
            if "action_mask" in info:
                raise missing_mask(0, " from `reset`")
            self._first_step = False
            self._look_for_unread_mask(self.env, info, self.num_envs)
        valid = None if self._resetting is None else ~self._resetting
        reward = as_rewards(reward if valid is None else np.where(valid, np.ravel(reward), 0), self.num_envs)
        terminated = np.array(terminated, bool)
        ended = by_env = np.logical_or(terminated, truncated)
        if self._max_steps:
            self._lengths += 1 if valid is None else valid
            ended = by_env | (self._lengths >= self._max_steps)
            self._lengths[ended] = 0
        if self._stock is None and by_env.any():
            self._settle_mode(info, int(by_env.argmax()))
        if valid is not None or (self._mode is not AutoresetMode.NEXT_STEP and ended.any()):
            self._autoresets += 1
            if self._autoresets <= _FIRST_CHECKS or self._autoresets % _CHECK_PERIOD == 0:
                self._check_spaces()
        same_step = self._mode is AutoresetMode.SAME_STEP
        live = ~(ended & ~by_env) if same_step else ~ended
        frame = self._frame(observation, info, live)
        self.spec.check(frame, live)

        ends = []
        for row in np.flatnonzero(ended).tolist():
            if same_step and by_env[row]:
                final, final_info = self._final(info, row)
                if not terminated[row]:
                    self._watch_for_echoes(final, frame, row)
            else:
                final, final_info = frame.at([row]), vector_infos.row_info(info, row)
            ends.append(End(row, bool(terminated[row]), final, final_info))

        self._resetting = by_env if ends and self._mode is AutoresetMode.NEXT_STEP else None
        if ends and (manual := ended if self._mode is AutoresetMode.DISABLED else ended & ~by_env).any():
            frame = frame.copy()
            first, first_info = self._reset_some(manual)
            fresh = self._frame(first, first_info, manual)
            self.spec.check(fresh, manual)
            frame, fresh = aligned(frame, fresh)
            frame.write(manual, fresh.at(manual))
        return TimeStep(self._remembered(frame), reward, ends, lambda row: vector_infos.row_info(info, row), valid)

    def count_objects(self) -> int:
        return 1 if self._stock is None else self.num_envs

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        if not isinstance(self._stock, AsyncVectorEnv):
            return run_here([self.env] if self._stock is None else self._stock.envs, calls)
        verb, name, arguments, keywords = calls[0]
        # An error in one of its workers would end them all.
        if not all(self._stock.call("has_wrapper_attr", name)):
            raise AttributeError(f"The environments and their wrappers have no attribute `{name}`.")
        if verb == "set":
            self._stock.set_attr(name, [call.arguments[0] for call in calls])
            return []
        return list(self._stock.call(name, *arguments, **keywords))

    def close(self) -> None:
        if self._singles and isinstance(self._base, SyncVectorEnv):
            self._base.envs = self._singles
        super().close()

    def _reset(self, **keywords: object) -> tuple[object, Info]:
        with self._blaming_spaces():
            result = self.env.reset(**keywords)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            fix = "Expected (observations, infos). For the old API, pass a function that makes one environment."
            raise BadValue(f"{result!r:.100}", fix)
        return result[0], vector_infos.as_dict(result[1])

    def _reset_some(self, rows: np.ndarray) -> tuple[object, Info]:
        try:
            return self._reset(options={"reset_mask": rows.copy()})
        except (ValueError, TypeError, AssertionError) as error:
            if isinstance(error, BadValue) or not self._max_steps or self.env is self._base:
                raise
            raise ValueError(
                f"`max_episode_steps` must reset single environments, which failed in {self.env}: {error} Give the "
                "limit to the vector environment when you make it, as in `make_vec(..., max_episode_steps=...)`."
            ) from error

    def _settle_mode(self, info: Info, row: int) -> None:
        """At an episode's end, where only an environment that has reset already needs to give a final observation."""
        key = vector_infos.final_key(info)
        if self._mode is None and key:
            self._mode = AutoresetMode.SAME_STEP
        elif self._mode is None or (key and self._mode is AutoresetMode.NEXT_STEP):
            raise BadValue(
                f'info["{key}"], though its autoreset mode is NEXT_STEP,' if key else "an end with no autoreset mode",
                f'Set `metadata["autoreset_mode"]` of {type(self._base).__name__} to the '
                "`gymnasium.vector.AutoresetMode` that holds: SAME_STEP if the step that ends an episode also resets "
                'it, and then give info["final_obs"]; NEXT_STEP if the step after it does, and then give none.',
                row,
            )

    def _check_spaces(self) -> None:
        self._watch.check(*spaces_of(self.env, "single_"), 0)
        for row, (watch, spaces) in enumerate(zip(self._member_watches, self._member_spaces())):
            watch.check(*spaces, row)

    def _member_spaces(self) -> list[tuple[object, object]]:
        if self._stock is None:
            return []
        return list(zip(self._stock.get_attr("observation_space"), self._stock.get_attr("action_space")))

    @contextlib.contextmanager
    def _blaming_spaces(self) -> Iterator[None]:
        """A vector environment fails to stack the observations of a member whose space has changed."""
        try:
            yield
        except (ValueError, KeyError) as error:
            if isinstance(self._stock, SyncVectorEnv):
                self._check_spaces()
            elif self._stock is not None:
                error.add_note("If `reset` changes the environment's spaces, set them in `__init__` instead.")
            raise

    def _remembered(self, frame: Observation) -> Observation:
        if self._echoes is not None and self._mode is AutoresetMode.SAME_STEP:
            self._acted_on = frame.copy()
        return frame

    def _watch_for_echoes(self, final: Observation, frame: Observation, row: int) -> None:
        def is_final(other: Observation) -> bool:
            return bool(equal(Observation(final.leaves), Observation(other.leaves).at([row]))[0])

        # An observation that stands still shows nothing.
        if self._echoes is None or self._acted_on is None or is_final(self._acted_on):
            return
        self._echoes = self._echoes + 1 if is_final(frame) else None
        if self._echoes == _MOST_ECHOES:
            raise BadValue(
                f"the next episode's first observation as the final one, in all {_MOST_ECHOES} truncations so far,",
                "AsyncVectorEnv in same-step mode loses an observation that `reset` changes in place. Return a copy, "
                "or use the next-step mode.",
                row,
            )

    def _frame(self, observation: Any, info: Info, live: np.ndarray) -> Observation:
        mask: Any = None
        if self._source == "observation":
            mask = observation["action_mask"]
        elif self._source == "method":
            mask = read_masks(self._base) if self._stock is None else self._stock.call("action_masks")
            mask = [self.spec.actions.convert_mask(row) for row in mask]
        elif self._source == "info":
            given = info.get("_action_mask", np.full(self.num_envs, "action_mask" in info))
            if (live & ~given).any():
                raise missing_mask(int((live & ~given).argmax()))
            mask = np.ones((self.num_envs, self.spec.actions.mask_width), bool)
            for row in np.flatnonzero(given).tolist():
                masks = info["action_mask"]
                own = vector_infos.row_info(masks, row) if isinstance(masks, Mapping) else masks[row]
                mask[row] = self.spec.actions.convert_mask(own)
        return self.spec.convert(observation, mask, self.num_envs)

    def _final(self, info: Info, row: int) -> tuple[Observation, dict[str, object]]:
        """The last frame and info of an episode that the environment reset in the same step."""
        observation, final_info = vector_infos.final_observation(info, row), vector_infos.final_info(info, row)
        if observation is None:
            fix = "A vector environment that resets in the same step must give it."
            raise BadValue('no info["final_obs"] at the end of an episode', fix, row)
        mask = None
        if self.masked:
            source = observation if self._source == "observation" and isinstance(observation, Mapping) else final_info
            mask = source.get("action_mask", np.ones(self.spec.actions.mask_width, bool))
        try:
            frame = self.spec.convert(observation, mask).copy()
            self.spec.check(frame, live=False)
        except BadValue as error:
            error.row = row
            raise
        return frame, final_info


def _stale_single_space(env: Env) -> str | None:
    """What to tell a user who gave one of these wrappers only the batched space, so that it kept the old single one."""
    for wrapper in layers(env):
        if isinstance(wrapper, TransformObservation | TransformAction):
            name = "action_space" if isinstance(wrapper, TransformAction) else "observation_space"
            batched, single = getattr(wrapper, name), getattr(wrapper, f"single_{name}")
            if batched != getattr(wrapper.env, name) and batched != batch_space(single, wrapper.num_envs):
                return (
                    f"{type(wrapper).__name__} has the `{name}` {batched}, but its `single_{name}` is {single}, "
                    f"and the agent reads that one. Pass `single_{name}=` to the wrapper."
                )
    return None

"""Single environments, in the old or the new API, stepped one after another in this process."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from kerasrl.envs.access import EnvCall, run_here
from kerasrl.envs.environment import Env, Info, attribute, is_instance
from kerasrl.envs.masks import missing_mask, read_masks
from kerasrl.envs.pool import End, ObjectPool, TimeStep
from kerasrl.envs.space_watch import SpaceWatch, spaces_of
from kerasrl.spaces.actions import copy_of
from kerasrl.spaces.observations import BadValue, Observation, aligned
from kerasrl.spaces.spec import Spec, as_rewards


class LocalPool(ObjectPool):
    def __init__(self, envs: list[Env], spec: Spec, max_steps: int | None, owned: bool) -> None:
        self.envs, self.num_envs = envs, len(envs)
        self.limit(max_steps)
        self._watches = [SpaceWatch(*spaces_of(env), spec) for env in envs]
        self._mask_methods: list[Any] = [None] * len(envs)
        self._plain_ints = isinstance(spec.actions.space, spaces.Discrete)
        self._later_seeds: Iterator[int] | None = None
        super().__init__(envs, spec, owned)

    def limit(self, max_steps: int | None) -> None:
        self._max_steps = max_steps
        self.time_limited = bool(max_steps or getattr(getattr(self.envs[0], "spec", None), "max_episode_steps", 0))

    def check_spaces(self, row: int, in_place: bool = True) -> None:
        self._watches[row].check(*spaces_of(self.envs[row]), row, in_place)

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        return run_here(self.envs, calls)

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> TimeStep:
        self._take_turn(seed)
        self._later_seeds = None if later_seeds is None else iter(later_seeds)
        self._lengths, self._seeds = [0] * self.num_envs, list(range(seed, seed + self.num_envs))
        for row in range(self.num_envs):
            observation, info = self._reset(row, seed + row)
            self._mask_methods[row] = attribute(self.envs[row], "action_masks")
            if row == 0:
                self._source = self._mask_source("action_mask" in info, self._mask_methods[0] is not None)
                self._frame, leaf = self.spec.zeros((self.num_envs,), self.masked), self.spec.leaves[0]
                self._plain = (None, None) if self.masked or leaf.path else (leaf.shape, leaf.dtype)
                self._look_for_unread_mask(self.envs[0], info)
            self._write(row, observation, info)
        self.spec.check(self._frame)
        return TimeStep.first(self._frame)

    def step(self, actions: np.ndarray) -> TimeStep:
        if self._lease.disturbed:
            return self._start_over(self._later_seeds)
        lengths, max_steps = self._lengths, self._max_steps
        # The usual observation, an array that needs no conversion, skips `_write`.
        first, (shape, dtype) = self._frame.leaves[0], self._plain
        envs, unmasked, array_type = self.envs, self._unmasked, np.ndarray
        rewards, infos, ends = [], [], []
        live = True
        for row, action in enumerate(actions.tolist() if self._plain_ints else copy_of(actions)):
            result = envs[row].step(action)
            if type(result) is not tuple or len(result) != 5:
                result = _from_old_step(result, row)
            observation, reward, terminated, truncated, info = result
            if max_steps:
                lengths[row] += 1
                truncated = truncated or lengths[row] >= max_steps
            ended = terminated or truncated
            if unmasked and info and not self._seen_keys.issuperset(info):
                if "action_mask" in info:
                    raise missing_mask(row, " from `reset`")
                self._look_for_unread_mask(envs[row], info)
            if type(observation) is array_type and observation.shape == shape and observation.dtype is dtype:
                first[row] = observation
            else:
                self._write(row, observation, info, final=ended)
            # An environment may reuse its reward array or its info, and `reset` may change them.
            rewards.append(reward.copy() if type(reward) is array_type else reward)
            if ended:
                info = dict(info or {})
                ends.append(End(row, bool(terminated), self._final_frame(row), info))
                live = self._restart(row)
            infos.append(info)
        if self._first_step:
            self._first_step = False
            self._look_for_unread_mask(self.envs[0], infos[0])
        self.spec.check(self._frame, live)
        return TimeStep(self._frame, as_rewards(rewards, self.num_envs), ends, infos.__getitem__)

    def _final_frame(self, row: int) -> Observation:
        final = self._frame.at([row])
        try:
            self.spec.check(final, live=False)
        except BadValue as error:
            error.row = row
            raise
        return final

    def _restart(self, row: int) -> bool:
        """Starts the next episode, unless `later_seeds` has run out."""
        seed = None
        if self.seed_stride:
            seed = self._seeds[row] = self._seeds[row] + self.seed_stride
        elif self._later_seeds is not None and (seed := next(self._later_seeds, None)) is None:
            return False
        self._lengths[row] = 0
        self._write(row, *self._reset(row, seed))
        return True

    def _reset(self, row: int, seed: int | None) -> tuple[object, Info]:
        env = self.envs[row]
        if seed is None:
            result = env.reset()
        elif _takes_seed(env):
            result = env.reset(seed=seed)
        else:
            if callable(set_seed := getattr(env, "seed", None)):
                set_seed(seed)
            result = env.reset()
        self.check_spaces(row, in_place=seed is not None)
        return result if _has_info(result, self.spec.observations.space) else (result, {})

    def _write(self, row: int, observation: object, info: Info, final: bool = False) -> None:
        try:
            converted = self.spec.convert(observation, self._mask(row, observation, info, final))
            if self.spec.sets:
                self._frame, converted = aligned(self._frame, converted)
            self._frame.write(slice(row, row + 1), converted)
        except BadValue as error:
            error.row = row
            raise

    def _mask(self, row: int, observation: object, info: Info, final: bool) -> object:
        if self._source is None:
            return None
        if self._source == "observation":
            return self.spec.mask_in(observation)
        if self._source == "info":
            mask = (info or {}).get("action_mask")
        else:
            method = self._mask_methods[row]
            mask = method() if callable(method) else read_masks(self.envs[row])
        if mask is None and not final:
            raise missing_mask()
        return np.ones(self.spec.actions.mask_width, bool) if mask is None else mask


def _takes_seed(env: Env) -> bool:
    parameters = inspect.signature(env.reset).parameters
    if "seed" in parameters:
        return True
    # The old gym's wrappers pass **kwargs on to a `reset` that may take none.
    forwards = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    inner = getattr(env, "env", None)
    return forwards and (not is_instance(inner) or _takes_seed(inner))


def _has_info(result: object, space: spaces.Space) -> bool:
    """Whether `reset` returned `(observation, info)`, and not an observation that looks like it."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        return False
    if isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(last := space[1], spaces.Dict):
        return set(result[1]) != set(last.spaces)
    return True


def _from_old_step(result: object, row: int) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        fix = "Expected (observation, reward, terminated, truncated, info)."
        raise BadValue(f"{result!r:.100} from `step`", fix, row)
    if len(result) == 5:
        return tuple(result)
    observation, reward, done, info = result
    truncated = bool(done and info and info.get("TimeLimit.truncated"))
    return observation, reward, done and not truncated, truncated, info

"""The collector's work on tensors: a policy and a `TensorEnv`, stepped together inside one compiled loop."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Tensor
from kerasrl.acting.policy import Policy
from kerasrl.envs.tensor.simulator import Episodes, Simulator, where_rows
from kerasrl.learning.on_device import Played
from kerasrl.ops import Categorical
from kerasrl.spaces.observations import Leaf, Observation


class Players(NamedTuple):
    """What each copy carries from step to step.

    Attributes:
        state, drift: The policy's recurrent state or None, and its correlated noise.
        total, discounted: The episode's return so far. The second is for the reward scaler.
    """

    episodes: Episodes
    state: Tensor | None
    drift: Tensor
    total: Tensor
    discounted: Tensor


class Record(NamedTuple):
    """What the host learns of each step, as `[time, copy]`.

    Attributes:
        total, length: Of the episode, where one ended. Elsewhere the length is 0.
        fault: 0, or 1 more than a position in `TensorCollector.faults`.
    """

    reward: Tensor
    total: Tensor
    length: Tensor
    fault: Tensor
    info: Mapping[str, Tensor]


class _Step(NamedTuple):
    frame: Observation
    state: Tensor | None
    action: Tensor
    log_prob: Tensor | None
    next_frame: Observation
    next_state: Tensor | None
    reward: Tensor
    terminated: Tensor
    ended: Tensor
    total: Tensor
    discounted: Tensor
    elapsed: Tensor
    info: Mapping[str, Tensor]


class TensorCollector:
    """Holds no episode: `Players` passes through it.

    Args:
        info_keys: The entries of infos to record, or None for all.
        may_warm_up: Whether actions are ever random.

    Attributes:
        faults: What each check that a step can fail found, and its fix. Known once `collect` has been traced.
    """

    def __init__(
        self,
        policy: Policy,
        simulator: Simulator,
        gamma: float,
        info_keys: Sequence[str] | None,
        with_log_prob: bool,
        may_warm_up: bool,
    ) -> None:
        self._policy, self._simulator, self._gamma, self._info_keys = policy, simulator, gamma, info_keys
        self._with_log_prob, self._may_warm_up = with_log_prob, may_warm_up
        self._actions, self._extras = policy.spec.interface.actions, policy.spec.extras.leaves
        self._correlation = policy.hooks.noise_correlation()
        self._variables = policy.hooks.variables() + simulator.variables
        self.faults: list[tuple[str, str]] = []

    def first_players(self, episodes: Episodes) -> Players:
        """As arrays."""
        size = self._simulator.size
        state = self._policy.first_state().repeat(size, axis=0) if self._policy.spec.state_size else None
        drift = np.zeros((size, self._actions.noise_width), np.float32)
        return Players(episodes, state, drift, np.zeros(size, np.float32), np.zeros(size, np.float32))

    def collect(self, players: Players, noise: Tensor, warming_up: Tensor) -> tuple[Players, Played, Record]:
        """A step for each row of `noise`."""
        players, steps = backend.scan(
            lambda now, row: self._step(now, row, warming_up), players, noise, self._variables
        )
        frames = _with_last(steps.frame, players.episodes.frame)
        played = Played(
            frames=frames,
            next_frames=steps.next_frame,
            action=steps.action,
            reward=steps.reward,
            terminated=steps.terminated,
            ended=steps.ended,
            extras={name: steps.info[name] for name in self._extras},
            states=_with_last(steps.state, players.state),
            next_states=steps.next_state,
            log_prob=steps.log_prob,
            discounted=steps.discounted,
        )
        info = {key: value for key, value in steps.info.items() if self._info_keys is None or key in self._info_keys}
        length = ops.where(steps.ended, steps.elapsed, 0)
        return players, played, Record(steps.reward, steps.total, length, self._find_faults(played), info)

    def _step(self, players: Players, noise: Tensor, warming_up: Tensor) -> tuple[Players, _Step]:
        frame, drift = players.episodes.frame, players.drift
        if self._correlation:
            drift = self._correlation * drift + noise
        choice = self._policy.step(frame, players.state, drift if self._correlation else noise, self._with_log_prob)
        action = ops.cast(choice.action, self._actions.dtype.name)
        if self._may_warm_up:
            action = ops.where(warming_up, self._random(noise, frame.mask), action)
        episodes, outcome = self._simulator.step(players.episodes, self._actions.decode(action, ops))
        ended, state = outcome.ended, choice.state
        step = _Step(
            frame=frame,
            state=players.state,
            action=action,
            log_prob=choice.log_prob,
            next_frame=outcome.frame,
            next_state=state,
            reward=outcome.reward,
            terminated=outcome.terminated,
            ended=ended,
            total=players.total + outcome.reward,
            discounted=self._gamma * players.discounted + outcome.reward,
            elapsed=players.episodes.elapsed + 1,
            info=self._wanted(outcome.info),
        )
        if state is not None:
            state = where_rows(ended, self._policy.initial_state(self._simulator.size), state)
        if self._correlation:
            drift = where_rows(ended, 0.0, drift)
        return Players(
            episodes, state, drift, ops.where(ended, 0.0, step.total), ops.where(ended, 0.0, step.discounted)
        ), step

    def _random(self, noise: Tensor, mask: Tensor | None) -> Tensor:
        """Uniform draws among the legal actions, from the noise that the policy would have used."""
        actions = self._actions
        if not actions.discrete:
            return ops.erf(noise / math.sqrt(2))
        return Categorical(noise[:, :-1], mask, None if actions.single else actions.sizes).mode()

    def _wanted(self, info: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if missing := [name for name in self._extras if name not in info]:
            raise ValueError(f'`extras` names "{missing[0]}", but the info from `step` has only {list(info)}.')
        wanted = {key: value for key, value in info.items() if self._info_keys is None or key in self._info_keys}
        return wanted | {name: self._simulator.convert(leaf, info[name]) for name, leaf in self._extras.items()}

    def _find_faults(self, played: Played) -> Tensor:
        """The checks that a pool makes. A frame from a reset counts with the step before it."""
        following, finite = played.frames.at(slice(1, None)), "Fill or drop missing values in the environment."
        checks = [("NaN or infinity as its reward", "Expected one finite number.", ops.isfinite(played.reward))]
        values = [(leaf, played.extras[name]) for name, leaf in self._extras.items()]
        for frame in (played.next_frames, following):
            values += zip(self._simulator.interface.leaves, frame.leaves)
        for leaf, value in values:
            if leaf.sizes is not None:
                checks.append(
                    (f"an unknown category in {leaf.label}", f"Expected a member of {leaf.space}.", _known(leaf, value))
                )
            elif leaf.dtype.kind == "f":
                checks.append((f"NaN or infinity in {leaf.label}", finite, ops.isfinite(value)))
        if following.mask is not None:
            edges = np.cumsum((0, *self._actions.sizes)).tolist()
            possible = ops.stack([ops.any(following.mask[..., a:b], axis=-1) for a, b in itertools.pairwise(edges)], -1)
            checks.append(("an action mask with no legal action", "Leave one legal, or end the episode.", possible))
        self.faults = [(what, fix) for what, fix, _ in checks]
        fault = ops.zeros(played.reward.shape, "int32")
        for number, (_, _, passed) in reversed(list(enumerate(checks, 1))):
            fault = ops.where(ops.all(ops.reshape(passed, (*fault.shape, -1)), axis=-1), fault, number)
        return fault


def _known(leaf: Leaf, value: Tensor) -> Tensor:
    start = leaf.start.astype(np.int32)
    return ops.logical_and(value >= start, value < start + np.asarray(leaf.sizes, np.int32))


def _with_last(rows: Tensor, last: Tensor) -> Tensor:
    return keras.tree.map_structure(lambda a, b: None if a is None else ops.concatenate([a, b[None]]), rows, last)

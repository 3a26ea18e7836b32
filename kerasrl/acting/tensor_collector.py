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
from kerasrl.experience.trajectory import Trajectory
from kerasrl.ops import Categorical
from kerasrl.spaces.extras import EPISODE_COSTS, EPISODE_ENDS
from kerasrl.spaces.observations import Leaf, Observation


class Streams(NamedTuple):
    """What each copy carries from step to step.

    Attributes:
        state, drift: The policy's recurrent state or None, and its correlated noise.
        total, discounted: The episode's return so far. The second is for the reward scaler.
        costs: Likewise, a column for each cost that has a limit, or else None.
    """

    episodes: Episodes
    state: Tensor | None
    drift: Tensor
    total: Tensor
    discounted: Tensor
    costs: Tensor | None


class Figures(NamedTuple):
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


class TensorCollector:
    """Holds no episode: `Streams` passes through it.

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
        info_keys: Sequence[str] | None,
        with_log_prob: bool,
        may_warm_up: bool,
    ) -> None:
        self._policy, self._simulator, self._info_keys = policy, simulator, info_keys
        self._with_log_prob, self._may_warm_up = with_log_prob, may_warm_up
        self._actions, self._extras = policy.spec.actions, policy.spec.extras.leaves
        self._correlation = policy.agent.noise_correlation()
        self._variables = policy.agent.variables + simulator.variables
        self.faults: list[tuple[str, str]] = []

    def start(self, episodes: Episodes) -> Streams:
        """As arrays."""
        size, spec = self._simulator.size, self._policy.spec
        for each in spec.sets:
            slots, choices = episodes.observation.leaves[each.mask].shape[1], self._simulator.spec.actions.width
            if slots > spec.max_items:
                raise ValueError(f"{each.label} has {slots:,} slots. Raise `max_items` from {spec.max_items:,}.")
            if each is spec.actions.among and slots > choices:
                raise ValueError(f"{each.label} has {slots} slots to choose from. Make the action Discrete({slots}).")
        state = self._policy.first_state().repeat(size, axis=0) if self._policy.spec.state_size else None
        drift = np.zeros((size, self._actions.noise_width), np.float32)
        costs = np.zeros((size, len(spec.extras.costs)), np.float32) if spec.extras.costs else None
        return Streams(episodes, state, drift, np.zeros(size, np.float32), np.zeros(size, np.float32), costs)

    def collect(
        self, streams: Streams, noise: Tensor, warming_up: Tensor
    ) -> tuple[Streams, Trajectory, Tensor, Figures]:
        """A step for each row of `noise`. The third result is each episode's discounted return so far."""
        streams, (steps, returns, figures) = backend.scan(
            lambda now, row: self._step(now, row, warming_up), streams, noise, self._variables
        )
        steps = steps._replace(valid=ops.ones_like(steps.ended), stream=ops.zeros(steps.shape, "int32"))
        fault = self._find_faults(steps, streams.episodes.observation)
        return streams, steps, returns, figures._replace(reward=steps.reward, fault=fault)

    def _step(
        self, now: Streams, noise: Tensor, warming_up: Tensor
    ) -> tuple[Streams, tuple[Trajectory, Tensor, Figures]]:
        policy, observation = self._policy, now.episodes.observation
        drift = self._correlation * now.drift + noise if self._correlation else now.drift
        action, log_prob, state = policy.step(
            observation, now.state, drift if self._correlation else noise, self._with_log_prob
        )
        action = ops.cast(action, self._actions.dtype.name)
        if self._may_warm_up:
            action = ops.where(warming_up, self._random(noise, observation.mask), action)
        episodes, (following, reward, terminated, ended, info) = self._simulator.step(
            now.episodes, self._actions.decode(action, ops)
        )
        if missing := [name for name in self._extras if name not in info]:
            source = policy.spec.extras.source_of(missing[0])
            raise ValueError(f'`{source}` names "{missing[0]}", but the info from `step` has only {list(info)}.')
        extras = {name: self._simulator.convert(leaf, info[name]) for name, leaf in self._extras.items()}
        if (costs := now.costs) is not None:
            costs += ops.stack([ops.cast(extras[name], "float32") for name in policy.spec.extras.costs], axis=1)
            extras |= {EPISODE_COSTS: costs, EPISODE_ENDS: ended}
            costs = where_rows(ended, 0.0, costs)
        state = policy.states.after(state, action, ops, reward)
        step = Trajectory(
            observation, action, reward, following, terminated, ended, None, None, extras, now.state, state, log_prob
        )
        total, discounted = now.total + reward, policy.agent.gamma * now.discounted + reward
        info = {key: value for key, value in info.items() if self._info_keys is None or key in self._info_keys}
        figures = Figures(None, total, ops.where(ended, now.episodes.elapsed + 1, 0), None, info)
        if state is not None:
            state = where_rows(ended, policy.initial_state(self._simulator.size), state)
        if self._correlation:
            drift = where_rows(ended, 0.0, drift)
        later = Streams(episodes, state, drift, ops.where(ended, 0.0, total), ops.where(ended, 0.0, discounted), costs)
        return later, (step, discounted, figures)

    def _random(self, noise: Tensor, mask: Tensor | None) -> Tensor:
        """Uniform draws among the legal actions, from the noise that the policy would have used."""
        actions = self._actions
        if not actions.discrete:
            return ops.erf(noise / math.sqrt(2))
        return Categorical(noise[:, :-1], mask, None if actions.single else actions.sizes).mode()

    def _find_faults(self, steps: Trajectory, last: Observation) -> Tensor:
        """The checks that a pool makes. An observation from a reset counts with the step before it."""
        following = keras.tree.map_structure(
            lambda rows, row: None if row is None else ops.concatenate([rows[1:], row[None]]), steps.observation, last
        )
        spec, finite = self._policy.spec, "Fill or drop missing values in the environment."
        checks = [("NaN or infinity as its reward", "Expected one finite number.", ops.isfinite(steps.reward))]
        values, layout = [(leaf, steps.extras[name], None) for name, leaf in self._extras.items()], spec.observations
        for seen in (steps.next_observation.leaves, following.leaves):
            masks = [seen[layout.masks[index]] if index in layout.masks else None for index in range(len(seen))]
            values += zip(layout.leaves, seen, masks)
        for leaf, value, present in values:
            if leaf.sizes is not None:
                fix = f"Expected a member of {leaf.space}."
                checks.append((f"an unknown category in {leaf.label}", fix, _known(leaf, value, present)))
            elif leaf.dtype.kind == "f":
                checks.append((f"NaN or infinity in {leaf.label}", finite, ops.isfinite(value)))
        if following.mask is not None and self._actions.among:
            flags = layout.nest([ops.cast(each, "float32") for each in following.leaves])
            possible = ops.any(self._actions.legal(flags, following.mask, ops), axis=-1)
            checks.append(("an action mask with no legal item", "Leave one legal, or end the episode.", possible))
        elif following.mask is not None:
            edges = np.cumsum((0, *self._actions.sizes)).tolist()
            possible = ops.stack([ops.any(following.mask[..., a:b], axis=-1) for a, b in itertools.pairwise(edges)], -1)
            checks.append(("an action mask with no legal action", "Leave one legal, or end the episode.", possible))
        self.faults = [(what, fix) for what, fix, _ in checks]
        fault = ops.zeros(steps.reward.shape, "int32")
        for number, (_, _, passed) in reversed(list(enumerate(checks, 1))):
            fault = ops.where(ops.all(ops.reshape(passed, (*fault.shape, -1)), axis=-1), fault, number)
        return fault


def _known(leaf: Leaf, value: Tensor, present: Tensor | None) -> Tensor:
    start = leaf.start.astype(np.int32)
    known = ops.logical_and(value >= start, value < start + np.asarray(leaf.sizes, np.int32))
    if present is None:
        return known
    return ops.logical_or(ops.all(ops.reshape(known, (*present.shape, -1)), axis=-1), ops.logical_not(present))

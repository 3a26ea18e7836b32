"""A user's observations, checked, and the policy's answers about them."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import spaces
from keras import ops

from kerasrl import backend
from kerasrl._types import Nest, Tensor
from kerasrl.acting.explorer import Explorer
from kerasrl.acting.policy import Choice, Mode, Policy, Query
from kerasrl.learning.masking import Masking
from kerasrl.spaces.observations import BadValue, Observation, ObservationLayout
from kerasrl.spaces.sets import batch_of, count_rows, extents, read_leaves
from kerasrl.spaces.spec import as_rewards

_REMEMBERED_DRAWS = 4096


class Predictor:
    """Behind `act`, `predict`, `value` and their like. It keeps the one episode that `act` plays."""

    def __init__(self, policy: Policy, masking: Masking, rng: np.random.Generator) -> None:
        self._policy, self._masking, self._rng = policy, masking, rng
        self._spec = policy.spec
        self._explorer: Explorer | None = None
        # The thread that plays a recurrent policy's episode.
        self._player: threading.Thread | None = None
        # Exploring actions that the Box clipped, by their observation.
        self._draws: dict[int, np.ndarray] = {}

    def reset(self) -> None:
        self._explorer = self._player = None

    def act(self, observation: Nest, mask: object, deterministic: bool, reward: object = None) -> Nest:
        frame = self._single_frame(observation, mask)
        if reward is not None and not self._policy.states.has_previous:
            raise ValueError("`reward` applies to a policy that takes `previous`, and this one does not.")
        if deterministic and not self._policy.spec.state_size:
            return self._spec.actions.to_env(self._policy.best_action(frame))[0]
        explorer = self._episode()
        if explorer.state is not None:
            self._player = threading.current_thread()
            self._take_reward(explorer, reward)
        explorer.refresh(Mode.BEST if deterministic else Mode.EXPLORE, frame.masked, 1)
        action = explorer.decide(frame).action
        if not (deterministic or self._spec.actions.discrete) and np.abs(action).max() > 1:
            self._draws[_fingerprint(frame)] = action
            if len(self._draws) > _REMEMBERED_DRAWS:
                del self._draws[next(iter(self._draws))]
        return self._spec.actions.to_env(action)[0]

    def unclipped(self, frame: Observation, action: np.ndarray) -> np.ndarray:
        """The draw behind a Box action that `act` clipped, which is what a policy gradient needs."""
        draw, actions = self._draws.pop(_fingerprint(frame), action), self._spec.actions
        pairs = zip(*(actions.flatten(actions.decode(each)).values() for each in (draw, action)))
        return draw if all(np.allclose(*pair) for pair in pairs) else action

    def ask(self, query: Query, observation: Nest, mask: object) -> np.ndarray:
        """The answer for one observation. It leaves a recurrent agent's state as it is."""
        frame = self._single_frame(observation, mask)
        state = None if (held := self._episode().state) is None else self._checked_state(held, 1)
        answer = self._policy.bind_query(query, frame.masked)(frame, state)[0]
        among = self._spec.actions.among
        return answer[: max(extents(frame.leaves[among.mask][0]), 1)] if among and answer.ndim else answer

    def predict(self, observations: Nest, mask: object, state: object, batch_size: int) -> Choice:
        frame = self._batch_frame(observations, mask)
        states, step = self._checked_state(state, frame.size), self._policy.bind(Mode.BEST, frame.masked)
        parts = [slice(start, start + batch_size) for start in range(0, frame.size, batch_size)]
        choices = [step(frame.at(part), None if states is None else states[part], None) for part in parts]
        actions = self._spec.actions
        action = actions.stack(actions.to_env(np.concatenate([choice.action for choice in choices])))
        return Choice(action, None, None if states is None else np.concatenate([choice.state for choice in choices]))

    def serve(
        self, observations: Nest, mask: Tensor | None, state: Tensor | None, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Actions and the next state, as `predict` gives them but on tensors. With noise, it explores."""
        frame, state = self._tensors(observations, mask, state)
        choice, actions = self._policy.step(frame, state, noise), self._spec.actions
        is_checked = frame.mask is None or actions.among
        action = choice.action if is_checked else _within_mask(choice.action, frame.mask, actions.sizes)
        return actions.decode(action, ops), choice.state

    def answer(self, query: Query, observations: Nest, mask: Tensor | None, state: Tensor | None) -> Tensor:
        """`ask` on a batch of tensors."""
        return query(*self._tensors(observations, mask, state))

    def _tensors(
        self, observations: Nest, mask: Tensor | None, state: Tensor | None
    ) -> tuple[Observation, Tensor | None]:
        spec = self._spec
        values = spec.observations.flatten(observations)
        leaves = tuple(ops.cast(value, leaf.dtype.name) for leaf, value in zip(spec.leaves, values))
        if (mask := self._find_mask(observations, mask)) is not None:
            mask = ops.cast(mask, "bool")
            mask = mask if spec.actions.among else ops.reshape(mask, (-1, spec.actions.mask_width))
        if state is None and self._policy.spec.state_size:
            state = self._policy.initial_state(ops.shape(leaves[0])[0])
        return Observation(leaves, mask), state

    def _take_reward(self, explorer: Explorer, reward: object) -> None:
        """An episode's first step follows none."""
        if self._policy.states.has_previous and explorer.state is not None and np.isnan(explorer.state[0, -1]):
            if reward is None:
                raise ValueError("This policy takes `previous`. Pass the last step's `reward`, or call `reset_state`.")
            explorer.take_reward(slice(1), as_rewards([reward], 1))

    def _episode(self) -> Explorer:
        if self._player not in (None, threading.current_thread()) and self._player.is_alive():
            raise RuntimeError(
                "A recurrent agent's `act` plays one episode, and another thread is in the middle of it. To serve "
                "several at once, keep a state for each, and call `predict(observations, state=state)`."
            )
        if self._explorer is None:
            self._explorer = Explorer(self._policy, 1, self._rng)
        return self._explorer

    def _find_mask(self, observation: Nest, mask: object) -> Nest:
        if (mask := self._masking.find(observation, mask)) is None and self._masking.used:
            raise ValueError(
                "This agent was trained with action masks. Pass `action_mask=`, with 1 for each legal action."
            )
        return mask

    def _frame(self, observation: Nest, mask: object, rows: int | None = None) -> Observation:
        spec, mask = self._spec, self._find_mask(observation, mask)
        if mask is not None and not spec.actions.sizes:
            raise ValueError(f"`action_mask` applies to discrete actions. The action space is {spec.actions.space}.")
        frame = spec.convert(observation, mask, rows)
        spec.check(frame)
        return spec.fitted(frame)

    def _single_frame(self, observation: Nest, mask: object) -> Observation:
        """With errors that name the two usual slips: all that `reset` returned, and a batch."""
        try:
            return self._frame(observation, mask)
        except BadValue as error:
            layout = self._spec.observations
            pair = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], Mapping)
            if pair and _has_shapes(layout, observation[0]):
                fix = "Pass the observation alone: `observation, info = env.reset()`."
                raise BadValue("a pair of an observation and a dict", fix) from error
            if _has_shapes(layout, observation, batch_axes=1):
                fix = "Pass one observation, with no batch axis. `predict` takes a batch."
                raise BadValue("a batch of observations", fix) from error
            raise

    def _batch_frame(self, observations: Nest, mask: object) -> Observation:
        layout = self._spec.observations
        if (columns := layout.leaves[0].columns) is not None and columns is layout.space:
            observations = columns.read(observations)
        if isinstance(observations, list | tuple) and _lists_samples(observations, layout):
            if layout.sets:
                observations = batch_of(layout, observations)
            else:
                observations = layout.nest(list(zip(*map(layout.flatten, observations))))
        if not (rows := count_rows(layout, observations)):
            fix = "`predict` takes one or more observations, and `act` takes one."
            raise BadValue(f"{observations!r:.100} as a batch", fix)
        try:
            return self._frame(observations, mask, rows)
        except ValueError as error:
            # A leaf of one number may come as a flat batch, so only a wider one shows that the batch axis is missing.
            if _has_shapes(layout, observations) and any(np.prod(leaf.shape) > 1 for leaf in layout.leaves):
                fix = "`predict` takes a batch. For one observation, use `act`."
                raise BadValue("one observation, with no batch axis", fix) from error
            raise

    def _checked_state(self, state: object, rows: int) -> np.ndarray | None:
        shape = (rows, self._policy.spec.state_size)
        if not shape[1]:
            if state is not None:
                raise ValueError("`state` applies to recurrent agents, and this one is not.")
            return None
        array = self._policy.first_state().repeat(rows, axis=0) if state is None else np.asarray(state, np.float32)
        if array.shape != shape:
            raise ValueError(f"Expected `state` to have shape {shape}. Received: {array.shape}.")
        if self._policy.states.has_previous and np.isnan(array[:, -1]).any():
            raise ValueError(
                "This policy takes `previous`, and its state lacks the last step's reward. For `predict`, put that "
                "in the last column: `state[:, -1] = rewards`."
            )
        if not np.isfinite(array).all():
            raise ValueError("Received NaN or an infinity in `state`. Pass the last `next_state`, or None to begin.")
        return array


def _within_mask(action: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    """Puts a legal choice in place of an illegal one, as NaN can give where tensors go unchecked."""
    flat = ops.reshape(action, (-1, int(np.prod(action.shape[1:]))))
    choices = np.arange(max(sizes), dtype=np.int32)
    exists = choices < np.array(sizes)[:, None]
    columns = np.where(exists, np.cumsum([0, *sizes[:-1]])[:, None] + choices, 0).astype(np.int32)
    legal = ops.take(ops.cast(mask, "float32"), columns, axis=1) * exists.astype(np.float32)
    chosen = ops.cast(ops.equal(ops.cast(flat[:, : len(sizes), None], "int32"), choices), "float32")
    repaired = ops.cast(backend.argmax(legal * (1 + chosen)), flat.dtype)
    if flat.shape[1] > len(sizes):
        repaired = ops.concatenate([repaired, flat[:, len(sizes) :]], axis=1)
    return ops.reshape(repaired, (-1, *action.shape[1:]))


def _fingerprint(frame: Observation) -> int:
    return hash(tuple(array.tobytes() for array in frame.arrays))


def _has_shapes(layout: ObservationLayout, observation: Nest, batch_axes: int = 0) -> bool:
    try:
        if layout.sets:
            return bool(read_leaves(layout, observation, count_rows(layout, observation) if batch_axes else None))
        shapes = [np.shape(value) for value in layout.flatten(observation)]
    except ValueError:
        return False
    pairs = zip(shapes, layout.leaves)
    return all(len(shape) >= batch_axes and shape[batch_axes:] == leaf.shape for shape, leaf in pairs)


def _lists_samples(items: Sequence[Nest], layout: ObservationLayout) -> bool:
    """Whether a sequence holds nested observations one by one, and is not a Tuple space's tuple of batches."""
    if not items or not isinstance(layout.space, spaces.Tuple):
        return bool(items) and isinstance(layout.space, spaces.Dict) and isinstance(items[0], Mapping)
    parts = len(layout.space)
    if not all(
        isinstance(item, list | tuple | np.ndarray) and np.iterable(item) and len(item) == parts for item in items
    ):
        if len(items) != parts:
            fix = f"Expected a list of observations, or a batch for each of the {parts} parts of {layout.space}."
            raise BadValue(f"a sequence of {len(items)} items", fix)
        return False
    if len(items) != parts:
        return True
    # As many observations as parts: the shapes may tell, or else the types.
    as_samples, as_batches = _has_shapes(layout, items[0]), _has_shapes(layout, items, batch_axes=1)
    if as_samples != as_batches:
        return as_samples
    if as_samples and type(items) is type(items[0]):
        fix = "Pass a list of tuples, one for each observation, or a tuple of arrays, one for each part."
        raise BadValue(f"{parts} sequences of {parts}, which could be observations or batches of their parts", fix)
    return isinstance(items, list) and isinstance(items[0], tuple)

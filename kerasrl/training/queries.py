"""A user's observations as checked frames, and the agent's answers about them."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasrl.envs.interface import Frame
from kerasrl.envs.observations import BadValue, Observations
from kerasrl.training.acting import Explorer, bind

_REMEMBERED_DRAWS = 4096


def user_frame(agent: keras.Model, observation: Any, mask: Any, rows: int | None = None) -> Frame:
    interface = agent._interface
    if mask is None and agent._mask_in_observation():
        mask = interface.observations.flatten(observation)[interface.mask_leaf]
    if mask is None and agent._state.masked:
        raise ValueError("This agent was trained with action masks. Pass `action_mask=`, with 1 for each legal action.")
    if mask is not None and not interface.actions.discrete:
        raise ValueError(f"`action_mask` applies to discrete actions. The action space is {interface.actions.space}.")
    frame = interface.frame(observation, mask, rows)
    interface.check(frame)
    return frame


def _single_frame(agent: keras.Model, observation: Any, mask: Any) -> Frame:
    """`user_frame`, with errors that name the two usual slips: all that `reset` returned, and a batch."""
    try:
        return user_frame(agent, observation, mask)
    except BadValue as error:
        layout = agent._interface.observations
        pair = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], Mapping)
        if pair and _has_shapes(layout, observation[0]):
            fix = "Pass the observation alone: `observation, info = env.reset()`."
            raise BadValue("a pair of an observation and a dict", fix) from error
        if _has_shapes(layout, observation, batch_axes=1):
            fix = "Pass one observation, with no batch axis. `predict` takes a batch."
            raise BadValue("a batch of observations", fix) from error
        raise


def _has_shapes(layout: Observations, observation: Any, batch_axes: int = 0) -> bool:
    try:
        shapes = [np.shape(value) for value in layout.flatten(observation)]
    except ValueError:
        return False
    pairs = zip(shapes, layout.leaves)
    return all(len(shape) >= batch_axes and shape[batch_axes:] == leaf.shape for shape, leaf in pairs)


def own_explorer(agent: keras.Model) -> Explorer:
    """The explorer behind `act`, whose episode `reset_state` ends."""
    runtime = agent._runtime
    if runtime.explorer is None:
        runtime.explorer = Explorer(agent, 1, agent._state.user_rng)
    return runtime.explorer


def act(agent: keras.Model, observation: Any, mask: Any, deterministic: bool) -> Any:
    frame, explorer = _single_frame(agent, observation, mask), own_explorer(agent)
    explorer.refresh("mode" if deterministic else "sample", len(frame) > len(agent._interface.leaves), 1)
    action, draws = explorer.choose(frame), agent._runtime.draws
    if not (deterministic or agent._interface.actions.discrete) and np.abs(action).max() > 1:
        draws[_fingerprint(frame)] = action
        if len(draws) > _REMEMBERED_DRAWS:
            del draws[next(iter(draws))]
    return agent._interface.to_env(action)[0]


def unclipped(agent: keras.Model, frame: Frame, action: np.ndarray) -> np.ndarray:
    """The draw behind a Box action that `act` clipped, which is what a policy gradient needs."""
    draw, actions = agent._runtime.draws.pop(_fingerprint(frame), action), agent._interface.actions
    return draw if np.allclose(actions.decode(draw), actions.decode(action)) else action


def _fingerprint(frame: Frame) -> int:
    return hash(tuple(array.tobytes() for array in frame))


def ask(agent: keras.Model, question: str, observation: Any, mask: Any) -> np.ndarray:
    """The answer for one observation. It leaves a recurrent agent's state as it is."""
    frame, state = _single_frame(agent, observation, mask), own_explorer(agent).state
    function = bind(agent, question, len(frame) > len(agent._interface.leaves))
    return function(*frame, *([] if state is None else [state]))[0][0]


def predict(agent: keras.Model, observations: Any, mask: Any, state: Any, batch_size: int) -> Any:
    layout = agent._interface.observations
    if isinstance(observations, list | tuple) and layout.leaves[0].path and _lists_samples(observations, layout):
        observations = layout.nest(list(zip(*map(layout.flatten, observations))))
    first = layout.flatten(observations)[0]
    if not np.ndim(first) or not len(first):
        raise BadValue(f"{first!r} as a batch", "`predict` takes one or more observations, and `act` takes one.")
    rows = len(first)
    try:
        arrays = user_frame(agent, observations, mask, rows)
    except ValueError as error:
        # A leaf of one number may come as a flat batch, so only a wider one shows that the batch axis is missing.
        if _has_shapes(layout, observations) and any(np.prod(leaf.shape) > 1 for leaf in layout.leaves):
            fix = "`predict` takes a batch. For one observation, use `act`."
            raise BadValue("one observation, with no batch axis", fix) from error
        raise
    function = bind(agent, "mode", len(arrays) > len(layout.leaves))
    if shape := agent._state_size and (rows, agent._state_size):
        arrays.append(np.zeros(shape, np.float32) if state is None else np.asarray(state, np.float32))
        if arrays[-1].shape != shape:
            raise ValueError(f"Expected `state` to have shape {shape}. Received: {arrays[-1].shape}.")
    elif state is not None:
        raise ValueError("`state` applies to agents with `recurrent_units`, and this one has none.")
    parts = [function(*(array[i : i + batch_size] for array in arrays)) for i in range(0, rows, batch_size)]
    action, *next_state = (np.concatenate(output) for output in zip(*parts))
    action = agent._interface.to_env(action)
    return (action, next_state[0]) if next_state else action


def _lists_samples(observations: Any, layout: Observations) -> bool:
    """Whether a sequence holds nested observations one by one, and is not a Tuple space's tuple of batches."""
    if isinstance(layout.leaves[0].path[0], str):
        return bool(observations) and isinstance(observations[0], Mapping)
    return isinstance(observations, list) and bool(observations) and isinstance(observations[0], tuple)

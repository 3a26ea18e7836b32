"""A `TensorEnv` with what the library adds: resets, the time limit, final observations and checks. All on tensors."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Nest, Tensor
from kerasrl.backend.programs import Program, program_of
from kerasrl.envs.masks import refuse_unread_mask
from kerasrl.envs.tensor.jax_envs import JaxEnv
from kerasrl.spaces.observations import Leaf, Observation
from kerasrl.spaces.sets import is_padded
from kerasrl.spaces.spec import Spec

# How TensorFlow and JAX say that a value was needed while there was only a symbol for it.
_BRANCH_ERRORS = ("OperatorNotAllowedInGraphError", "TracerBoolConversionError")
_VALUE_ERRORS = ("TracerArrayConversionError", "TracerIntegerConversionError", "ConcretizationTypeError")


class Episodes(NamedTuple):
    """Where each copy stands: the leaves of its state, its episode's steps so far, and what to act on."""

    state: tuple[Tensor, ...]
    elapsed: Tensor
    observation: Observation


class Outcome(NamedTuple):
    """What a step did. `observation` is what it led to, before any reset."""

    observation: Observation
    reward: Tensor
    terminated: Tensor
    ended: Tensor
    info: Mapping[str, Tensor]


class Simulator:
    """Holds no episode, so a compiled function of it can serve any number of runs.

    Attributes:
        seeds: What the environment draws from. A compiled function sets it first, and returns its state last.
        variables: All that its methods can read or change, once `trace` has found them.
    """

    def __init__(self, env: Any, spec: Spec, size: int, max_steps: int | None, use_masks: bool) -> None:
        self.env, self.spec, self.size, self.max_steps = env, spec, size, max_steps
        in_method = callable(getattr(env, "action_mask", None))
        if in_method and not spec.actions.sizes:
            raise ValueError(f"`action_mask` applies to discrete actions. Received: {spec.actions.space}.")
        self.masked = use_masks and spec.actions.mask_width > 0 and (in_method or spec.mask_leaf is not None)
        self.seeds = keras.random.SeedGenerator(0)
        self.variables = [self.seeds.state]
        self._unmasked = use_masks and spec.actions.mask_width > 0 and not self.masked
        self._structure: Nest = None

    def trace(self) -> Program:
        """What a reset and a step compile to as the environment is now."""
        actions = self.spec.actions
        example = narrowed(actions.stack(actions.to_env(np.zeros((self.size, *actions.shape), actions.dtype))))

        def play(action: Nest) -> list[Tensor]:
            start = self.start()
            return [part for part in keras.tree.flatten((start, self.advance(start, action))) if part is not None]

        program = program_of(play, example, self.variables)
        self.variables = program.variables
        return program

    def start(self) -> Episodes:
        with self._running("reset"):
            state = self.env.reset(self.size, self.seeds)
        self._structure = keras.tree.map_structure(lambda _: 0, state)
        leaves = tuple(self._rows(f"a part of the state, {path},", part) for path, part in _named(state))
        return Episodes(leaves, ops.zeros((self.size,), "int32"), self._observe(leaves))

    def step(self, episodes: Episodes, action: Tensor) -> tuple[Episodes, Outcome]:
        """`action` is as the environment takes it. Copies whose episode ends start their next one."""
        episodes, outcome = self.advance(episodes, action)

        def restarted() -> Episodes:
            def choose(new: Tensor, old: Tensor) -> Tensor:
                return None if new is None else where_rows(outcome.ended, new, old)

            return keras.tree.map_structure(choose, self.start(), episodes)

        return backend.branch(ops.any(outcome.ended), restarted, episodes, self.variables), outcome

    def _typed(self, action: Nest) -> Nest:
        """With int32 for each part that is whole, and float32 for the others."""
        actions = self.spec.actions
        values = {
            path: ops.cast(value, "float32" if actions.leaves[path].space.dtype.kind == "f" else "int32")
            for path, value in actions.flatten(action).items()
        }
        return actions.nest(values)

    def advance(self, episodes: Episodes, action: Tensor) -> tuple[Episodes, Outcome]:
        """`step`, with no reset."""
        action = self._typed(action)
        with self._running("step"):
            result = self.env.step(self._nested(episodes.state), action, self.seeds)
        if not (isinstance(result, tuple | list) and len(result) == 4 and isinstance(result[3], Mapping)):
            raise TypeError(
                "Expected `step` to return (state, reward, terminated, info), where info is a dict. The library "
                f"itself truncates at `max_episode_steps`. Received: {_describe(result)}."
            )
        state = self._like(result[0], episodes.state)
        reward = ops.cast(self._one_each("the reward", result[1]), "float32")
        ended = terminated = ops.cast(self._one_each("`terminated`", result[2]), "bool")
        elapsed, frame = episodes.elapsed + 1, self._observe(state)
        if self.max_steps:
            ended = ops.logical_or(ended, elapsed >= self.max_steps)
        if isinstance(self.env, JaxEnv):
            ended = ops.logical_or(ended, result[0]["truncated"])
        info = {key: self._rows(f'info["{key}"]', value, scalar=True) for key, value in _flat(result[3]).items()}
        if "action_mask" in info and self._unmasked:
            raise ValueError('A TensorEnv gives masks from a method `action_mask(state)`, not in info["action_mask"].')
        if self._unmasked:
            given = self.env.env if isinstance(self.env, JaxEnv) else self.env
            refuse_unread_mask(given, info, self.spec, self.size)
        return Episodes(state, elapsed, frame), Outcome(frame, reward, terminated, ended, info)

    def convert(self, leaf: Leaf, value: Tensor, slots: int = 0) -> Tensor:
        """A batch of the leaf's shape and dtype. `slots` are those of its set."""
        value = self._rows(leaf.label, value)
        shape = (self.size, *leaf.shape_with(slots))
        if tuple(value.shape) != shape and not (np.prod(shape) == self.size == np.prod(value.shape)):
            raise ValueError(
                f"Expected {leaf.label} to have the shape {shape}: a member of {leaf.space} for each copy. "
                f"Received: {tuple(value.shape)}. Make the values and the space agree."
            )
        if leaf.dtype.kind != "f" and not leaf.is_set_mask and "float" in _dtype(value):
            raise ValueError(
                f"Expected {leaf.label} to hold whole numbers, as {leaf.space} does. Received: {_dtype(value)}. "
                'Cast it with `keras.ops.cast(x, "int32")`, or declare a float32 Box.'
            )
        return ops.cast(ops.reshape(value, shape), leaf.dtype.name)

    def raw_observation(self, episodes: Episodes) -> Nest:
        with self._running("observe"):
            return self.env.observe(self._nested(episodes.state))

    def _observe(self, state: tuple[Tensor, ...]) -> Observation:
        spec = self.spec
        with self._running("observe"):
            observation = self.env.observe(self._nested(state))
        leaves = self._leaves(observation)
        if not self.masked:
            return Observation(leaves)
        if spec.mask_leaf is not None:
            mask = leaves[spec.mask_leaf]
        else:
            with self._running("action_mask"):
                mask = self._rows("the action mask", self.env.action_mask(self._nested(state)))  # type: ignore[attr-defined]
        if not spec.actions.is_mask_shape(tuple(mask.shape[1:])):
            raise ValueError(
                f"Expected the action mask to have the shape {(self.size, spec.actions.mask_width)}: a flag for "
                f"each choice of {spec.actions.space}. Received: {tuple(mask.shape)}."
            )
        return Observation(leaves, ops.reshape(ops.cast(mask, "bool"), (self.size, -1)))

    def _leaves(self, observation: Nest) -> tuple[Tensor, ...]:
        layout = self.spec.observations
        for each in layout.sets:
            if not is_padded(layout.pick(observation, each)):
                raise ValueError(
                    f'Expected {each.label} to be `{{"items": items, "mask": flags}}`, since a TensorEnv has fixed '
                    "shapes. Pad the items to `[copies, slots, ...]`, and flag the slots that hold one."
                )
        values = layout.flatten(observation)
        slots = {index: values[mask].shape[-1] for index, mask in layout.masks.items()}
        leaves = [self.convert(leaf, values[index], slots.get(index, 0)) for index, leaf in enumerate(layout.leaves)]
        for index, mask in layout.masks.items():
            present = ops.reshape(leaves[mask], (self.size, -1) + (1,) * len(layout.leaves[index].shape))
            leaves[index] = ops.where(present, leaves[index], ops.zeros_like(leaves[index]))
        return tuple(leaves)

    def _nested(self, state: tuple[Tensor, ...]) -> Nest:
        return keras.tree.pack_sequence_as(self._structure, list(state))

    def _like(self, state: Nest, before: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The leaves of the state that `step` returned, which must be made as the one that it took."""
        new, old = _named(state), _named(self._nested(before))
        fix = "A compiled loop needs a state of one structure, shape and dtype. Pad what grows, and cast what differs."
        if [path for path, _ in new] != [path for path, _ in old]:
            parts = [[path for path, _ in named] for named in (old, new)]
            raise ValueError(f"`reset` gave a state with the parts {parts[0]}, and `step` gave {parts[1]}. {fix}")
        leaves = tuple(ops.convert_to_tensor(part) for _, part in new)
        for (path, theirs), ours in zip(old, leaves):
            if _describe(ours) != _describe(theirs):
                raise ValueError(f"`step` changed {path} from {_describe(theirs)} to {_describe(ours)}. {fix}")
        return leaves

    def _rows(self, what: str, value: Tensor, scalar: bool = False) -> Tensor:
        """`value` as a tensor with a row for each copy. If `scalar` allows it, one number serves for all."""
        try:
            tensor = ops.convert_to_tensor(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"Expected {what} to be a tensor. Received: {value!r:.100}.") from error
        if scalar and not len(tensor.shape):
            return ops.broadcast_to(tensor, (self.size,))
        if tuple(tensor.shape[:1]) != (self.size,) or None in tuple(tensor.shape):
            raise ValueError(
                f"Expected {what} to have a fixed shape with a row for each of the {self.size} copies. Received: "
                f"{tuple(tensor.shape)}. What all copies share belongs in an attribute of the environment."
            )
        return tensor

    def _one_each(self, what: str, value: Tensor) -> Tensor:
        if len(getattr(value, "shape", ())) == 0 and ops.is_tensor(value) and self.size > 1:
            raise ValueError(f"Expected {what} to have the shape ({self.size},). Received one number for all copies.")
        tensor = self._rows(what, value, scalar=True)
        if np.prod(tensor.shape) != self.size:
            raise ValueError(f"Expected {what} to have the shape ({self.size},). Received: {tuple(tensor.shape)}.")
        return ops.reshape(tensor, (self.size,))

    @contextlib.contextmanager
    def _running(self, method: str) -> Iterator[None]:
        """Explains the errors of code that works on arrays, but cannot be compiled."""
        where = f"{type(self.env).__name__}.{method}"
        try:
            yield
        except Exception as error:
            kind, text = type(error).__name__, str(error)
            if kind in _BRANCH_ERRORS:
                raise TypeError(
                    f"`{where}` uses a tensor in a Python `if`, `while`, `and`, `or` or loop, and it has no value "
                    "while it is compiled. Compute both sides, and choose with `keras.ops.where`."
                ) from error
            if kind in _VALUE_ERRORS or "symbolic tf.Tensor" in text or "SymbolicTensor" in text:
                raise TypeError(
                    f"`{where}` hands a tensor to NumPy or to plain Python, and it has no value while it is compiled. "
                    "Use `keras.ops`, and `keras.ops.take(table, index)` to look into an array."
                ) from error
            raise


def where_rows(rows: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return ops.where(ops.reshape(rows, (-1,) + (1,) * (len(old.shape) - 1)), new, old)


def _named(state: Nest) -> list[tuple[str, Tensor]]:
    pairs = keras.tree.flatten_with_path(state)
    return [("state" + "".join(f"[{key!r}]" for key in path), part) for path, part in pairs]


def _dtype(tensor: Tensor) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def _describe(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"{len(value)} values"
    return f"{_dtype(value)}{list(value.shape)}" if ops.is_tensor(value) else type(value).__name__  # type: ignore[attr-defined]


def narrowed(actions: Nest) -> Nest:
    """A batch of actions with no 64-bit types, which JAX lacks."""
    return keras.tree.map_structure(lambda a: a.astype(np.float32 if a.dtype.kind == "f" else np.int32), actions)


def _flat(info: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With `info["a"]["b"]` as "a.b"."""
    flat: dict[str, Tensor] = {}
    for key, value in info.items():
        new = {f"{key}.{k}": v for k, v in _flat(value).items()} if isinstance(value, Mapping) else {key: value}
        if twice := new.keys() & flat.keys():
            raise ValueError(f'Two entries of the info would be named "{min(twice)}". Rename one.')
        flat |= new
    return flat

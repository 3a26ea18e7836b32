"""Runs JAX functions of one environment on a batch of them."""

from collections.abc import Callable

import jax
import keras

from kerasrl._types import Nest, Tensor


class Copies:
    """A state may be any pytree, and may hold random keys. Outside, it is a list of plain arrays.

    Args:
        reset: From a key to a state and an observation.
        step: From a key, a state and an action to the next state and anything else.
    """

    def __init__(self, reset: Callable[[Tensor], tuple[Nest, Nest]], step: Callable[..., tuple[Nest, ...]]) -> None:
        self._reset_one, self._step_one = reset, step
        self._reset = jax.jit(jax.vmap(self._flat_reset))

    def observation_shapes(self) -> Nest:
        return jax.eval_shape(self._reset_one, jax.random.PRNGKey(0))[1]

    def reset(self, size: int, seed: keras.random.SeedGenerator) -> tuple[list[Tensor], Nest]:
        return self._reset(jax.random.split(seed.next(), size))

    def step(self, state: list[Tensor], action: Tensor, seed: keras.random.SeedGenerator) -> tuple[Nest, ...]:
        return jax.vmap(self._flat_step)(jax.random.split(seed.next(), len(jax.tree.leaves(action)[0])), state, action)

    def _flat_reset(self, key: Tensor) -> tuple[list[Tensor], Nest]:
        state, observation = self._reset_one(key)
        leaves, self._structure = jax.tree.flatten(state)
        self._is_key = [_is_key(leaf) for leaf in leaves]
        return _plain(leaves), observation

    def _flat_step(self, key: Tensor, before: list[Tensor], action: Tensor) -> tuple[Nest, ...]:
        leaves = [jax.random.wrap_key_data(leaf) if is_key else leaf for leaf, is_key in zip(before, self._is_key)]
        state, *rest = self._step_one(key, jax.tree.unflatten(self._structure, leaves), action)
        after = _plain(jax.tree.leaves(state))
        # A number that `reset` gave as a Python scalar may come back with another dtype, or with an axis of 1.
        if [leaf.size for leaf in after] == [leaf.size for leaf in before]:
            after = [_like(new, old) for new, old in zip(after, before)]
        return after, *rest


def _like(new: Tensor, old: Tensor) -> Tensor:
    """A value that the old dtype could not hold keeps its own, for the caller to refuse."""
    fits = jax.numpy.can_cast(new.dtype, old.dtype, "same_kind")
    return (new.astype(old.dtype) if fits else new).reshape(old.shape)


def _is_key(leaf: Tensor) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaves: list[Tensor]) -> list[Tensor]:
    return [jax.random.key_data(leaf) if _is_key(leaf) else jax.numpy.asarray(leaf) for leaf in leaves]

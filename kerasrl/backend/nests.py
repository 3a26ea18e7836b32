"""Nests of arrays as flat lists, which is how compiled functions take and return them. None stays where it is."""

from collections.abc import Iterable

import keras

from kerasrl._types import Nest, Tensor


def arrays_of(nest: Nest) -> list[Tensor]:
    return [leaf for leaf in keras.tree.flatten(nest) if leaf is not None]


def filled(nest: Nest, values: Iterable[object]) -> Nest:
    """`nest` with these in place of its arrays."""
    remaining = iter(values)
    leaves = [leaf if leaf is None else next(remaining) for leaf in keras.tree.flatten(nest)]
    return keras.tree.pack_sequence_as(nest, leaves)


def outline(nest: Nest) -> Nest:
    """Something to fill, which keeps no tensor alive."""
    return filled(nest, [0] * len(arrays_of(nest)))

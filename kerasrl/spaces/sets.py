"""Sets of items, between the forms that users give and the one that agents hold.

An agent holds a `Sequence` as `{"items": ..., "mask": ...}`: each array of the items with an axis for them, and a
flag that is false where that axis is only padded. Padding is zeros. Users may give that form too.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from kerasrl._types import Nest
from kerasrl.spaces.observations import ITEMS, MASK, BadValue, ItemSet, ObservationLayout, padded_to

# The default of `max_items`.
MAX_ITEMS = 4096
FEWEST_SLOTS = 4


def slots_for(items: int) -> int:
    """4, 8, 12, 16, 24, 32, 48 and so on, since each size is compiled anew."""
    step = max(FEWEST_SLOTS, 1 << max(items.bit_length() - 2, 0))
    return max(-(-items // step), 1) * step


def extents(present: np.ndarray) -> np.ndarray:
    """How far each row's items reach. That is their number, unless there are gaps between them."""
    return (present * np.arange(1, present.shape[-1] + 1)).max(axis=-1, initial=0)


def reach(present: np.ndarray) -> int:
    """The largest of `extents`."""
    used = present.nonzero()[-1]
    return int(used.max()) + 1 if len(used) else 0


def resized(array: np.ndarray, slots: int, axis: int = 1) -> np.ndarray:
    if array.shape[axis] >= slots:
        return array[(slice(None),) * axis + (slice(slots),)]
    return padded_to(array, (*array.shape[:axis], slots, *array.shape[axis + 1 :]))


def stacked(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Arrays whose first axis may differ, as one batch."""
    slots = max(len(row) if row.ndim else 0 for row in rows)
    return np.stack([resized(row, slots, 0) if row.ndim else row for row in rows])


def read_leaves(layout: ObservationLayout, observation: Nest, rows: int | None) -> list[np.ndarray]:
    """The converted leaves of a batch of `rows` observations, or of a single one."""
    batch = () if rows is None else (rows,)
    found = {
        index: leaf.convert(layout.pick(observation, leaf), batch)
        for index, leaf in enumerate(layout.leaves)
        if leaf.set_path is None
    }
    for each in layout.sets:
        value = layout.pick(observation, each)
        arrays = _read_set(layout, each, value) if rows is None else _read_sets(layout, each, value, rows)
        found |= zip(each.leaves, arrays)
    return [found[index] for index in range(len(layout.leaves))]


def count_rows(layout: ObservationLayout, observations: Nest) -> int:
    """Of a batch in any form. What has no axis has none."""
    first = layout.leaves[0]
    if first.set_path is None:
        value = layout.pick(observations, first)
    elif isinstance(value := layout.pick(observations, layout.sets[0]), Mapping):
        value = value[MASK] if is_padded(value) else _part(layout, layout.sets[0], value, 0)
    return len(value) if isinstance(value, list | tuple) or np.ndim(value) else 0


def padded_batch(layout: ObservationLayout, observations: Nest) -> Nest:
    return layout.nest(read_leaves(layout, observations, count_rows(layout, observations)))


def batch_of(layout: ObservationLayout, observations: Sequence[Nest]) -> Nest:
    """From a list of single ones."""
    return layout.nest([stacked(column) for column in zip(*(read_leaves(layout, each, None) for each in observations))])


def as_given(layout: ObservationLayout, leaves: Sequence[np.ndarray]) -> Nest:
    """One observation as its environment gave it. Only the padded form can have gaps, and it keeps them."""

    def unpadded(space: spaces.Space, value: Nest) -> Nest:
        if isinstance(space, spaces.Dict):
            return {key: unpadded(space[key], part) for key, part in value.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(unpadded, space.spaces, value))
        if not isinstance(space, spaces.Sequence) or (count := int(value[MASK].sum())) != extents(value[MASK]):
            return value
        return _at(value[ITEMS], slice(count)) if space.stack else tuple(_at(value[ITEMS], i) for i in range(count))

    return unpadded(layout.space, layout.nest(leaves)) if layout.sets else layout.nest(leaves)


def _at(items: Nest, index: int | slice) -> Nest:
    if isinstance(items, dict):
        return {key: _at(part, index) for key, part in items.items()}
    return tuple(_at(part, index) for part in items) if isinstance(items, tuple) else items[index]


def is_padded(value: object) -> bool:
    return isinstance(value, Mapping) and value.keys() == {ITEMS, MASK}


def _part(layout: ObservationLayout, each: ItemSet, item: Nest, index: int) -> Any:
    """What an item, or a stack of them, has of the leaf at `index`."""
    leaf = layout.leaves[index]
    try:
        for key in leaf.path[len(each.path) + 1 :]:
            item = item[key]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise BadValue(f"items without {leaf.label}: {item!r:.100}", f"Expected a member of {each.space}.") from error
    return item


def _length(each: ItemSet, value: Any) -> int:
    if not isinstance(value, str) and hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0:
        return len(value)
    raise BadValue(f"{each.label} = {value!r:.100}, which is no list of items", f"Expected a member of {each.space}.")


def _read_set(layout: ObservationLayout, each: ItemSet, value: Any) -> list[np.ndarray]:
    """With one slot at least."""
    if is_padded(value):
        return _read_padded(layout, each, value, ())
    inner, indices = each.space.feature_space, each.leaves[:-1]
    if isinstance(value, Mapping) or (each.space.stack and isinstance(inner, spaces.Tuple)):
        columns = [_part(layout, each, value, index) for index in indices]
    elif _length(each, value) and isinstance(inner, spaces.Dict | spaces.Tuple):
        columns = [[_part(layout, each, item, index) for item in value] for index in indices]
    else:
        columns = [value] * len(indices)
    leaves = [layout.leaves[index] for index in indices]
    if not any(counts := [_length(each, column) for column in columns]):
        return [*(np.zeros((1, *leaf.shape), leaf.dtype) for leaf in leaves), np.zeros(1, bool)]
    return [*(leaf.convert(column, (max(counts),)) for leaf, column in zip(leaves, columns)), np.ones(counts[0], bool)]


def _read_sets(layout: ObservationLayout, each: ItemSet, value: Any, rows: int) -> list[np.ndarray]:
    if is_padded(value):
        return _read_padded(layout, each, value, (rows,))
    if isinstance(value, Mapping):
        counts = {_length(each, _part(layout, each, value, index)) for index in each.leaves[:-1]}
        value = [_at(dict(value), row) for row in range(rows)] if counts == {rows} else ()
    if _length(each, value) != rows:
        raise BadValue(f"{each.label} for another number of observations", f"Expected {rows:,} sets, one for each.")
    read = []
    for row, one in enumerate(value):
        try:
            read.append(_read_set(layout, each, one))
        except BadValue as error:
            error.row = row
            raise
    return [stacked(column) for column in zip(*read)]


def _read_padded(layout: ObservationLayout, each: ItemSet, value: Any, batch: tuple[int, ...]) -> list[np.ndarray]:
    shape, arrays = (*batch, *(np.shape(value[MASK])[len(batch) : len(batch) + 1] or (1,))), []
    present = layout.leaves[each.mask].convert(value[MASK], shape)
    for index in each.leaves[:-1]:
        array = layout.leaves[index].convert(_part(layout, each, value[ITEMS], index), shape).copy()
        array[~present] = 0
        arrays.append(array)
    return [resized(array, max(shape[-1], 1), len(batch)) for array in (*arrays, present)]

"""Sharding each batch over the replicas of a `tf.distribute` strategy.

Every replica runs `train_step` on its rows. `total` makes a mean cover all rows, and each loss counts for
its replica's share, so the summed gradients are those of one device with the whole batch.
"""

import contextlib
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from kerasrl._types import Batch, Logs, Nest, Tensor

Step = Callable[[Batch], Logs]


class Devices:
    """The strategy in whose scope this was made, if any."""

    def __init__(self) -> None:
        self._strategy = tf.distribute.get_strategy()
        self.distributed: bool = tf.distribute.has_strategy()

    def scope(self) -> contextlib.AbstractContextManager[object]:
        return self._strategy.scope() if self.distributed else contextlib.nullcontext()

    def require_own(self, variables: Sequence[keras.Variable]) -> None:
        made_here = self._strategy.extended.variable_created_in_scope
        if strangers := [variable.path for variable in variables if not made_here(variable.value)]:
            raise ValueError(
                f"The agent and the variable {strangers[0]} belong to different `tf.distribute` strategies. "
                "Make the agent, its networks and its optimizers in one `strategy.scope()`."
            )

    def run(self, step: Step, data: Batch) -> Logs:
        """The logs of `step(data)`: a scalar is averaged over the replicas, and the rows of others are joined."""
        if not self.distributed:
            return step(data)
        strategy, rows = self._strategy, data["weight"].shape[0]
        size = -(-rows // strategy.num_replicas_in_sync)

        def shard(context: tf.distribute.experimental.ValueContext) -> Batch:
            index = np.arange(size) + size * context.replica_id_in_sync_group
            part = keras.tree.map_structure(lambda x: tf.gather(x, np.minimum(index, rows - 1)), data)
            return {**part, "weight": tf.transpose(tf.transpose(part["weight"]) * (index < rows))}

        def join(value: Tensor) -> Tensor:
            parts = [tf.cast(part, tf.float32) for part in strategy.experimental_local_results(value)]
            return tf.concat(parts, 0)[:rows] if parts[0].shape.rank else tf.add_n(parts) / len(parts)

        names: list[str] = []

        def ordered(part: Batch) -> list[Tensor]:
            logs = step(part)
            names[:] = logs
            return list(logs.values())

        values = strategy.run(ordered, (strategy.experimental_distribute_values_from_function(shard),))
        return dict(zip(names, map(join, values)))


def replica() -> tuple[Tensor, int]:
    """Which replica this code runs on, and of how many."""
    context = tf.distribute.get_replica_context()
    return (context.replica_id_in_sync_group, context.num_replicas_in_sync) if context else (0, 1)


def own_rows(rows: Tensor) -> Tensor:
    """This replica's share of a whole batch's, as `Devices.run` gives it."""
    number, count = replica()
    size = -(-rows.shape[0] // count)
    return rows if count == 1 else tf.gather(rows, tf.minimum(tf.range(size) + size * number, rows.shape[0] - 1))


def total(value: Tensor) -> Tensor:
    """The sum of `value` over the replicas."""
    return value if replica()[1] == 1 else tf.distribute.get_replica_context().all_reduce("SUM", value)


def keep_if(
    condition: Tensor, fn: Callable[[], Nest], otherwise: Callable[[], Nest], state: Sequence[keras.Variable]
) -> Nest:
    """In place of `tf.cond`, inside which replicas cannot exchange gradients: runs `fn`, and may undo it."""
    before = [tf.identity(variable.value) for variable in state]
    with tf.control_dependencies(before):
        result = fn()
    for variable, old in zip(state, before):
        variable.assign(tf.where(condition, variable.value, old))
    return keras.tree.map_structure(lambda new, old: tf.where(condition, new, old), result, otherwise())

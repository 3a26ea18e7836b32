"""What an export adds around a policy for logged decisions: a table's raw columns, and exploring with propensities."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def dtype_of(labels: Sequence[Any] | None) -> tf.DType:
    """Of a column that holds these labels, or else numbers."""
    return tf.float32 if labels is None else tf.string if isinstance(labels[0], str) else tf.float64


def codes(column: tf.Tensor, labels: Sequence[Any]) -> tf.Tensor:
    """Each value's position among the labels, or NaN."""
    is_text = column.dtype == tf.string
    known = tf.constant(labels if is_text else list(map(float, labels)), column.dtype)
    found = tf.equal((tf.strings.strip(column) if is_text else column)[:, None], known)
    return tf.where(tf.reduce_any(found, axis=1), tf.cast(tf.argmax(found, axis=1), tf.float32), math.nan)


def uniform(shape: tf.Tensor) -> tf.Tensor:
    # Seeded by the clock: with TensorFlow's own seeds, each load of a model would repeat the same draws.
    seed = tf.stack([tf.cast(tf.timestamp() * 1e6, tf.int64), tf.random.uniform((), maxval=2**62, dtype=tf.int64)])
    return tf.random.stateless_uniform(shape, seed, minval=np.finfo(np.float32).tiny)


def explore_choices(best: tf.Tensor, legal: tf.Tensor, share: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Takes any legal choice in this share of the rows. Returns the choices, and the chance that each had."""
    legal = tf.cast(legal, tf.float32)
    draws = uniform(tf.shape(legal) + np.array([0, 1], np.int32))
    choice = tf.where(draws[:, 0] < share, tf.argmax(draws[:, 1:] * legal, axis=1, output_type=best.dtype), best)
    return choice, share / tf.reduce_sum(legal, axis=1) + (1 - share) * tf.cast(choice == best, tf.float32)


def explore_box(best: tf.Tensor, low: np.ndarray, high: np.ndarray, share: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Draws from a normal distribution that is cut off at the bounds. Returns the actions, and their densities."""
    best, stddev = tf.cast(best, tf.float32), np.maximum(share * (high - low), 1e-30).astype(np.float32)
    first, last = (0.5 * tf.math.erfc((best - bound) / (stddev * math.sqrt(2))) for bound in (low, high))
    draw = tf.math.ndtri(tf.clip_by_value(first + uniform(tf.shape(best)) * (last - first), 1e-7, 1 - 1e-7))
    density = tf.where(high > low, tf.exp(-0.5 * draw**2) / (math.sqrt(2 * math.pi) * stddev * (last - first)), 1.0)
    return tf.clip_by_value(best + stddev * draw, low, high), tf.reduce_prod(density, list(range(1, 1 + low.ndim)))

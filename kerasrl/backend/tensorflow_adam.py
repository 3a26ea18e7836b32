"""Adam's step as one op for each variable. Keras's has 40, which are a third of the time that a trace takes."""

import contextlib
import functools
from collections.abc import Iterator

import keras
import tensorflow as tf

from kerasrl._types import Tensor
from kerasrl.backend import private


@contextlib.contextmanager
def adam_in_one_op(optimizer: keras.Optimizer) -> Iterator[None]:
    """Replaces `update_step` alone, so clipping, decay and averages stay Keras's. Other optimizers stay whole."""
    is_plain = type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW) and not optimizer.amsgrad
    if not is_plain or "update_step" in vars(optimizer) or tf.distribute.has_strategy():
        yield
        return
    usual = optimizer.update_step

    @functools.cache
    def numbers() -> dict[str, Tensor]:
        step = tf.cast(optimizer.iterations + 1, "float32")
        beta1, beta2, epsilon = (tf.cast(x, "float32") for x in (optimizer.beta_1, optimizer.beta_2, optimizer.epsilon))
        powers = {"beta1_power": tf.pow(beta1, step), "beta2_power": tf.pow(beta2, step)}
        return {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, **powers}

    def update_step(gradient: Tensor, variable: tf.Variable, learning_rate: Tensor) -> None:
        if not variable.dtype == gradient.dtype == tf.float32:
            return usual(gradient, variable, learning_rate)  # type: ignore[no-any-return]
        mean, square = (slot.value.handle for slot in private.adam_slots(optimizer, variable))
        rate = tf.cast(learning_rate, "float32")
        tf.raw_ops.ResourceApplyAdam(var=variable.handle, m=mean, v=square, lr=rate, grad=gradient, **numbers())

    vars(optimizer)["update_step"] = update_step
    try:
        yield
    finally:
        del vars(optimizer)["update_step"]

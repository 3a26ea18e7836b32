"""Writes a policy as a SavedModel, from either backend."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# Maps named input tensors, and noise or None, to named output tensors.
Policy = Callable[[dict[str, Any], Any], dict[str, Any]]
# For each name, the shape of one sample and the dtype.
Specs = Mapping[str, tuple[tuple[int, ...], Any]]


def write_saved_model(
    path: str,
    policy: Policy,
    inputs: Specs,
    inner_dtypes: Mapping[str, Any],
    action_dtype: Any,
    noise: tuple[str, int],
) -> None:
    """Writes the signatures `serving_default` and `sample`, and only the variables that they read.

    Args:
        inner_dtypes: What `policy` takes for each input. JAX has no 64-bit types, so casts happen here.
        noise: "gumbel" or "normal", and the width.
    """
    run = policy if keras.backend.backend() == "tensorflow" else _from_jax(policy, inputs)

    def endpoint(samples: bool) -> Any:
        def serve(*tensors: Any) -> dict[str, Any]:
            named = {name: tf.cast(tensor, inner_dtypes[name]) for name, tensor in zip(inputs, tensors)}
            outputs = run(named, _draw(*noise, rows=tf.shape(tensors[0])[0]) if samples else None)
            return {**outputs, "action": tf.cast(outputs["action"], action_dtype)}

        specs = [tf.TensorSpec((None, *shape), dtype, name) for name, (shape, dtype) in inputs.items()]
        return tf.function(serve, input_signature=specs, autograph=False)

    module = tf.Module()
    module.serve, module.sample = endpoint(False), endpoint(True)
    signatures = {"serving_default": module.serve, "sample": module.sample}
    traces = {name: function.get_concrete_function() for name, function in signatures.items()}
    module.policy_variables = list({id(v): v for trace in traces.values() for v in trace.variables}.values())
    tf.saved_model.save(module, path, signatures=traces)


def _draw(kind: str, width: int, rows: Any) -> Any:
    # Seeded by the clock: with TensorFlow's own seeds, each load of a model would repeat the same draws.
    clock = tf.cast(tf.timestamp() * 1e6, tf.int64)
    seed = tf.stack([clock, tf.random.uniform((), maxval=2**62, dtype=tf.int64)])
    if kind == "normal":
        return tf.random.stateless_normal((rows, width), seed)
    uniform = tf.random.stateless_uniform((rows, width), seed, minval=np.finfo(np.float32).tiny)
    return -tf.math.log(-tf.math.log(uniform))


def _from_jax(policy: Policy, inputs: Specs) -> Policy:
    from jax.experimental import jax2tf

    def stateless(named: dict[str, Any], noise: Any) -> dict[str, Any]:
        with keras.StatelessScope():
            return policy(named, noise)

    def run(named: dict[str, Any], noise: Any) -> dict[str, Any]:
        shapes = [dict.fromkeys(inputs, "b, ..."), None if noise is None else "b, ..."]
        convert = jax2tf.convert(
            stateless, polymorphic_shapes=shapes, with_gradient=False, native_serialization_platforms=("cpu", "cuda")
        )
        return dict(convert(named, noise))

    return run

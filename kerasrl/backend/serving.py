"""Writes a policy as a SavedModel, a LiteRT model or an ONNX model."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from kerasrl import _checks

# Maps named input tensors, and noise or None, to named output tensors.
Policy = Callable[[dict[str, object], object], dict[str, object]]
# For each name, the shape of one sample and the dtype.
Specs = Mapping[str, tuple[tuple[int, ...], DTypeLike]]

_ONNX_OPSET = 17


@dataclass
class Servable:
    """A policy with its signature.

    Attributes:
        inner_dtypes: What `policy` takes for each input. JAX has no 64-bit types, so casts happen here.
        noise: How many Gumbel numbers a draw takes, and then how many normal ones.
    """

    policy: Policy
    inputs: Specs
    inner_dtypes: Mapping[str, DTypeLike]
    action_dtypes: Mapping[str, DTypeLike]
    noise: tuple[int, int]

    def write(self, path: Path, format: str) -> None:
        if format == "tf_saved_model":
            self._write_saved_model(path, samples=True)
        elif keras.backend.backend() != "tensorflow":
            raise ValueError(
                f'`format="{format}"` needs the TensorFlow backend. Save a .keras file, and export it from a '
                "process with KERAS_BACKEND=tensorflow."
            )
        elif format == "litert":
            with tempfile.TemporaryDirectory() as folder:
                self._write_saved_model(Path(folder), samples=False)
                path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(folder).convert())
        else:
            self._write_onnx(path)

    def _write_saved_model(self, path: Path, samples: bool) -> None:
        """Only the variables that the signatures read are written."""
        module = tf.Module()
        module.serve = self._endpoint(samples=False)
        traces = {"serving_default": module.serve.get_concrete_function()}
        if samples:
            module.sample = self._endpoint(samples=True)
            traces["sample"] = module.sample.get_concrete_function()
        module.policy_variables = list({id(v): v for trace in traces.values() for v in trace.variables}.values())
        tf.saved_model.save(module, str(path), signatures=traces)

    def _write_onnx(self, path: Path) -> None:
        convert = _checks.require("tf2onnx.convert", "onnx", "Exporting to ONNX")
        onnx = _checks.require("onnx", "onnx", "Exporting to ONNX")
        function = self._endpoint(samples=False)
        model, _ = convert.from_function(function, function.input_signature, opset=_ONNX_OPSET)
        # tf2onnx only logs an op that it cannot convert, and leaves it in the model.
        if unknown := {node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type)}:
            raise ValueError(f"ONNX has no {', '.join(sorted(unknown))}, which the policy uses. Export a SavedModel.")
        path.write_bytes(model.SerializeToString())

    def _endpoint(self, samples: bool) -> tf.types.experimental.PolymorphicFunction:
        run = self.policy if keras.backend.backend() == "tensorflow" else _from_jax(self.policy, self.inputs)

        def serve(*tensors: tf.Tensor) -> dict[str, object]:
            named = {name: tf.cast(tensor, self.inner_dtypes[name]) for name, tensor in zip(self.inputs, tensors)}
            outputs = run(named, _draw(*self.noise, rows=tf.shape(tensors[0])[0]) if samples else None)
            return outputs | {name: tf.cast(outputs[name], dtype) for name, dtype in self.action_dtypes.items()}

        specs = [tf.TensorSpec((None, *shape), dtype, name) for name, (shape, dtype) in self.inputs.items()]
        return tf.function(serve, input_signature=specs, autograph=False)


def _draw(gumbel_width: int, normal_width: int, rows: tf.Tensor) -> tf.Tensor:
    # Seeded by the clock: with TensorFlow's own seeds, each load of a model would repeat the same draws.
    clock = tf.cast(tf.timestamp() * 1e6, tf.int64)
    seed = tf.stack([clock, tf.random.uniform((), maxval=2**62, dtype=tf.int64)])
    uniform = tf.random.stateless_uniform((rows, gumbel_width), seed, minval=np.finfo(np.float32).tiny)
    normal = tf.random.stateless_normal((rows, normal_width), seed + 1)
    return tf.concat([-tf.math.log(-tf.math.log(uniform)), normal], axis=1)


def _from_jax(policy: Policy, inputs: Specs) -> Policy:
    from jax.experimental import jax2tf

    def stateless(named: dict[str, object], noise: object) -> dict[str, object]:
        with keras.StatelessScope():
            return policy(named, noise)

    def run(named: dict[str, object], noise: object) -> dict[str, object]:
        shapes = [dict.fromkeys(inputs, "b, ..."), None if noise is None else "b, ..."]
        convert = jax2tf.convert(
            stateless, polymorphic_shapes=shapes, with_gradient=False, native_serialization_platforms=("cpu", "cuda")
        )
        return dict(convert(named, noise))

    return run

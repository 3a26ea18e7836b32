"""Writes a policy as a SavedModel, a LiteRT model or an ONNX model."""

import functools
import json
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

from kerasrl import _checks
from kerasrl.backend import serving_tables

# Maps named input tensors, and noise or None, to named output tensors.
Policy = Callable[[dict[str, object], object], dict[str, object]]

_ONNX_OPSET = 17


class Input(NamedTuple):
    """One input of an export.

    Attributes:
        shape: Of one sample.
        inner_dtype: What the policy takes. JAX has no 64-bit types, so casts happen here.
        bounds: The least and the greatest value that it may have, or None.
        set_mask: If its first axis is a set's slots, the input that says which of them hold items.
    """

    shape: tuple[int | None, ...]
    dtype: DTypeLike
    inner_dtype: DTypeLike
    bounds: tuple[ArrayLike, ArrayLike] | None
    set_mask: str | None = None


@dataclass
class Servable:
    """A policy with its signature.

    Attributes:
        noise: How many Gumbel numbers a draw takes, and then how many normal ones.
        mask: The input that has the action mask, if one does.
        sizes: The choices of each discrete part of an action.
        columns: For a table: the inputs that stand for "observation", each with its labels or None.
        labels: Those of the actions, if they have any.
        explore: How much `action` explores, and the space that it is from.
        among: The mask of the set whose items are the choices, if one's are.
    """

    policy: Policy
    inputs: Mapping[str, Input]
    action_dtypes: Mapping[str, DTypeLike]
    noise: tuple[int, int]
    mask: str | None
    sizes: Sequence[int]
    columns: Mapping[str, Sequence[Any] | None] = field(default_factory=dict)
    labels: Sequence[Any] | None = None
    explore: tuple[float, Any] | None = None
    among: str | None = None

    def write(self, path: Path, format: str) -> None:
        if format == "tf_saved_model":
            self._write_saved_model(path, is_final=True)
        elif keras.backend.backend() != "tensorflow":
            raise ValueError(
                f'`format="{format}"` needs the TensorFlow backend. Save a .keras file, and export it from a '
                "process with KERAS_BACKEND=tensorflow."
            )
        elif format == "litert":
            with tempfile.TemporaryDirectory() as folder:
                self._write_saved_model(Path(folder), is_final=False)
                path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(folder).convert())
            if vocabulary := self._vocabulary():
                # As LiteRT's own tools attach files to a model.
                with zipfile.ZipFile(path, "a") as archive:
                    archive.writestr("vocabulary.json", vocabulary)
        else:
            self._write_onnx(path)

    def _write_saved_model(self, path: Path, is_final: bool) -> None:
        """Only the variables that the signatures read are written. One that is not final is for a converter."""
        module = tf.Module()
        module.serve = self._endpoint(is_final)
        traces = {"serving_default": module.serve.get_concrete_function()}
        if is_final and self.explore is None:
            module.sample = self._endpoint(is_final, samples=True)
            traces["sample"] = module.sample.get_concrete_function()
        module.policy_variables = list({id(v): v for trace in traces.values() for v in trace.variables}.values())
        tf.saved_model.save(module, str(path), signatures=traces)

    def _write_onnx(self, path: Path) -> None:
        convert = _checks.require("tf2onnx.convert", "onnx", "Exporting to ONNX")
        onnx = _checks.require("onnx", "onnx", "Exporting to ONNX")
        function = self._endpoint(is_final=False)
        model, _ = convert.from_function(function, function.input_signature, opset=_ONNX_OPSET)
        # tf2onnx only logs an op that it cannot convert, and leaves it in the model.
        if unknown := {node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type)}:
            raise ValueError(f"ONNX has no {', '.join(sorted(unknown))}, which the policy uses. Export a SavedModel.")
        if vocabulary := self._vocabulary():
            model.metadata_props.add(key="vocabulary", value=vocabulary)
        path.write_bytes(model.SerializeToString())

    def _endpoint(self, is_final: bool, samples: bool = False) -> tf.types.experimental.PolymorphicFunction:
        run = (
            self.policy if keras.backend.backend() == "tensorflow" else _from_jax(self.policy, self.inputs, self.among)
        )

        def serve(*tensors: tf.Tensor) -> dict[str, object]:
            raw = dict(zip(specs, tensors))
            faults = {
                f"`{name}` has an infinity.": _infinities(raw[name]) for name in self.columns if not self.columns[name]
            }
            if self.columns:
                pairs = [(raw.pop(name), labels) for name, labels in self.columns.items()]
                coded = [serving_tables.codes(x, labels) if labels and is_final else x for x, labels in pairs]
                raw["observation"] = tf.stack(coded, axis=1)
            faults |= self._pad_sets(raw)
            named = {name: tf.cast(raw[name], spec.inner_dtype) for name, spec in self.inputs.items()}
            gumbel = self.noise[0] if self.among is None else tf.shape(raw[self.among])[1] + 1
            outputs = run(named, _draw(gumbel, self.noise[1], rows=tf.shape(tensors[0])[0]) if samples else None)
            if self.among is not None and "probabilities" in outputs:
                outputs["probabilities"] = tf.convert_to_tensor(outputs["probabilities"])[:, :-1]
            outputs |= self._explored(outputs, raw)
            outputs = (_asserted if is_final else _guarded)(outputs, faults | self._faults(raw))
            outputs |= {name: tf.cast(outputs[name], dtype) for name, dtype in self.action_dtypes.items()}
            if self.labels and is_final and "action" in outputs:
                outputs["action"] = tf.gather(np.array(self.labels), outputs["action"])
            return outputs

        specs = {
            name: tf.TensorSpec((None,), serving_tables.dtype_of(labels if is_final else None), name)
            for name, labels in self.columns.items()
        }
        for name, spec in self.inputs.items():
            if name != "observation" or not self.columns:
                specs[name] = tf.TensorSpec((None, *spec.shape), spec.dtype, name)
        return tf.function(serve, input_signature=list(specs.values()), autograph=False)

    def _pad_sets(self, raw: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Gives each set one more slot, so that no axis is empty. Returns the faults of inputs that disagree."""
        sets = {name: spec for name, spec in self.inputs.items() if spec.set_mask}
        faults = {
            f"`{name}` and `{spec.set_mask}` differ in their number of items.": tf.abs(
                tf.shape(raw[name])[1] - tf.shape(raw[spec.set_mask or name])[1]
            )
            for name, spec in sets.items()
        }
        for name, spec in sets.items():
            # LiteRT pads no booleans.
            values = tf.cast(raw[name], tf.int32) if raw[name].dtype == tf.bool else raw[name]
            raw[name] = tf.cast(tf.pad(values, [(0, 0), (0, 1)] + [(0, 0)] * len(spec.shape[1:])), raw[name].dtype)
        return faults

    def _legal_items(self, raw: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """As 1 and 0. From an empty set, the choice is the first."""
        legal = present = tf.cast(raw[self.among or ""], tf.float32)
        slots = tf.shape(present)[1]
        if self.mask is not None:
            flags = tf.cast(tf.cast(raw[self.mask], tf.bool), tf.float32)
            legal *= tf.concat([flags, tf.zeros_like(present)], 1)[:, :slots]
        return legal + (1 - tf.reduce_max(present, 1, keepdims=True)) * tf.cast(tf.range(slots) < 1, tf.float32)

    def _explored(self, outputs: Mapping[str, Any], raw: Mapping[str, tf.Tensor]) -> dict[str, object]:
        if self.explore is None:
            return {}
        (share, space), best = self.explore, tf.convert_to_tensor(outputs["action"])
        if not self.sizes:
            return dict(zip(("action", "propensity"), serving_tables.explore_box(best, space.low, space.high, share)))
        shape = (tf.shape(best)[0], self.sizes[0])
        if self.among is not None:
            legal = self._legal_items(raw)
        else:
            legal = tf.ones(shape) if self.mask is None else tf.reshape(tf.cast(raw[self.mask], tf.bool), shape)
        choice, chance = serving_tables.explore_choices(best - int(space.start), legal, share)
        return {"action": choice + int(space.start), "propensity": chance}

    def _vocabulary(self) -> str | None:
        """For the formats that take and give codes."""
        columns = {name: labels for name, labels in self.columns.items() if labels}
        return json.dumps({"inputs": columns, "action": self.labels}) if columns or self.labels else None

    def _faults(self, raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """For each way in which inputs can be bad, its message and how many values are."""
        passes = {}
        for name, spec in self.inputs.items():
            if spec.bounds is not None:
                floats = raw[name].dtype.is_floating
                value = tf.cast(raw[name], tf.float32 if floats else tf.int64)
                low, high = (tf.constant(bound, value.dtype) for bound in spec.bounds)
                fault = "NaN or an infinity. Fill or drop missing values" if floats else "a value outside its space"
                good = (value >= low) & (value <= high)
                if spec.set_mask:
                    absent = tf.logical_not(raw[spec.set_mask])
                    good |= functools.reduce(tf.expand_dims, [-1] * len(spec.shape[1:]), absent)
                passes[f"`{name}` has {fault}."] = good
        if self.mask is not None and self.among is not None:
            passes[f"`{self.mask}` leaves no legal item."] = tf.reduce_max(self._legal_items(raw), axis=1) > 0
        elif self.mask is not None:
            parts = np.repeat(np.eye(len(self.sizes), dtype=np.float32), self.sizes, axis=0)
            legal = tf.cast(tf.reshape(tf.cast(raw[self.mask], tf.bool), (-1, len(parts))), tf.float32)
            passes[f"`{self.mask}` leaves no legal action."] = tf.matmul(legal, parts) > 0
        # Not by negating, which a converter may fold into a comparison that NaN passes.
        return {message: tf.reduce_sum(1 - tf.cast(good, tf.int32)) for message, good in passes.items()}


def _asserted(outputs: dict[str, object], faults: Mapping[str, tf.Tensor]) -> dict[str, object]:
    with tf.control_dependencies([tf.debugging.Assert(tf.equal(n, 0), [message]) for message, n in faults.items()]):
        return {name: tf.identity(output) for name, output in outputs.items()}


def _guarded(outputs: dict[str, object], faults: Mapping[str, tf.Tensor]) -> dict[str, object]:
    """LiteRT and ONNX have no assertions, but their runtimes refuse an index that is out of bounds."""
    if not faults:
        return outputs
    index = 3 * tf.minimum(sum(faults.values()), 1)
    # A runtime that clamps or wraps the index gets 0 too. The 1 keeps converters from folding it away.
    zero = tf.gather(tf.constant([0, 1, 0]), index[None], name="refuse_NaN_or_unknown_category_or_empty_mask")[0]
    tensors = {name: tf.convert_to_tensor(output) for name, output in outputs.items()}
    return {name: tensor + tf.cast(zero, tensor.dtype) for name, tensor in tensors.items()}


def _draw(gumbel_width: int, normal_width: int, rows: tf.Tensor) -> tf.Tensor:
    uniform = serving_tables.uniform(tf.stack([rows, gumbel_width + normal_width]))
    normal = tf.math.ndtri(tf.clip_by_value(uniform[:, gumbel_width:], 1e-7, 1 - 1e-7))
    return tf.concat([-tf.math.log(-tf.math.log(uniform[:, :gumbel_width])), normal], axis=1)


def _infinities(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(tf.abs(values) > np.finfo(np.float32).max, tf.int32))


def _from_jax(policy: Policy, inputs: Mapping[str, Input], among: str | None) -> Policy:
    from jax.experimental import jax2tf

    def stateless(named: dict[str, object], noise: object) -> dict[str, object]:
        with keras.StatelessScope():
            return policy(named, noise)

    def run(named: dict[str, object], noise: object) -> dict[str, object]:
        slots = {name: f"n{number}, " for number, name in enumerate(inputs)}
        given = {name: f"b, {slots.get(spec.set_mask or '', '')}..." for name, spec in inputs.items()}
        shapes = [given, None if noise is None else f"b, {slots[among][:-2]} + 1" if among else "b, ..."]
        convert = jax2tf.convert(
            stateless, polymorphic_shapes=shapes, with_gradient=False, native_serialization_platforms=("cpu", "cuda")
        )
        return dict(convert(named, noise))

    return run

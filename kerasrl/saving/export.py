"""The policy alone, for serving: raw observations in, actions for the environment out."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from numpy.typing import DTypeLike

from kerasrl import _checks
from kerasrl._types import Nest, Tensor
from kerasrl.envs.frame import Frame
from kerasrl.memory.segment import Spec
from kerasrl.networks.layers import all_layers
from kerasrl.saving import checkpoint, files
from kerasrl.saving.input_names import input_names

Query = Callable[[Frame, Tensor | None], Tensor]


class Served(NamedTuple):
    """What an export computes from raw observations, a mask and a state. The last two may be None.

    Attributes:
        act: Also takes noise or None. Gives the actions and the next state.
        answer: First takes one of `queries`, which are the other outputs by name.
    """

    act: Callable[[Nest, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    answer: Callable[[Query, Nest, Tensor, Tensor], Tensor]
    gives_action: bool
    queries: Mapping[str, Query]


def check_outputs(outputs: str | Sequence[str]) -> list[str]:
    check = _checks.one_of("action", "value", "probabilities")
    return [check("outputs", name) for name in ([outputs] if isinstance(outputs, str) or not outputs else outputs)]


def export(model: keras.Model, path: str, format: str, spec: Spec, takes_mask: bool, served: Served) -> None:
    _checks.one_of("tf_saved_model", "litert", "onnx")("format", format)
    if format != "tf_saved_model" and any("16" in layer.compute_dtype for layer in all_layers(model)):
        raise ValueError(
            f'`format="{format}"` needs float32, and this agent uses mixed precision. Save its weights, make it '
            "again in float32, call `load_weights(path, training_state=False)`, and export that."
        )
    # Imported here, since training on JAX must not load TensorFlow.
    from kerasrl.backend.serving import Servable

    interface = spec.interface
    actions = interface.actions
    leaves = dict(zip(input_names([leaf.name for leaf in interface.leaves]), interface.leaves))
    inputs: dict[str, tuple[tuple[int, ...], DTypeLike]] = {
        name: (leaf.shape, leaf.space.dtype) for name, leaf in leaves.items()
    }
    inner_dtypes: dict[str, DTypeLike] = {name: leaf.dtype for name, leaf in leaves.items()}
    if takes_mask:
        inputs["action_mask"], inner_dtypes["action_mask"] = ((actions.mask_width,), np.bool_), np.bool_
    if spec.state_size:
        inputs["state"], inner_dtypes["state"] = ((spec.state_size,), np.float32), np.float32
    outputs = dict(zip(input_names(["_".join(map(str, ("action", *path))) for path in actions.leaves]), actions.leaves))
    outputs = outputs if served.gives_action else {}

    def policy(named: dict[str, object], noise: object) -> dict[str, object]:
        observations = interface.observations.nest([named[name] for name in leaves])
        given = observations, named.get("action_mask"), named.get("state")
        action, next_state = served.act(*given, noise)
        values = actions.flatten(action)
        results = {name: values[path] for name, path in outputs.items()}
        results |= {name: served.answer(query, *given) for name, query in served.queries.items()}
        return results if next_state is None else {**results, "next_state": next_state}

    dtypes = {name: actions.leaves[path].space.dtype for name, path in outputs.items()}
    noise = (actions.gumbel_width, actions.noise_width - actions.gumbel_width)
    checkpoint.require_writable(model, path, overwrite=True)
    with files.writing(path, make_parents=True) as staged:
        Servable(policy, inputs, inner_dtypes, dtypes, noise).write(staged, format)

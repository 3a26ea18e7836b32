"""The policy alone, for serving: raw observations in, actions for the environment out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from kerasrl import _checks
from kerasrl._types import Nest, Tensor
from kerasrl.networks.layers import all_layers
from kerasrl.saving import checkpoint, files
from kerasrl.saving.input_names import input_names
from kerasrl.spaces.observations import Leaf, Observation
from kerasrl.spaces.spec import Spec
from kerasrl.spaces.tables import Columns

Query = Callable[[Observation, Tensor | None], Tensor]

_FINITE = (np.finfo(np.float32).min, np.finfo(np.float32).max)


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


class Masking(Protocol):
    used: bool | None

    @property
    def in_observation(self) -> bool: ...


def check_outputs(outputs: str | Sequence[str]) -> list[str]:
    check = _checks.one_of("action", "value", "probabilities")
    return [check("outputs", name) for name in ([outputs] if isinstance(outputs, str) or not outputs else outputs)]


def export(
    model: keras.Model, path: str, format: str, spec: Spec, masking: Masking, served: Served, explore: float | None
) -> None:
    _checks.one_of("tf_saved_model", "litert", "onnx")("format", format)
    if format != "tf_saved_model" and any("16" in layer.compute_dtype for layer in all_layers(model)):
        raise ValueError(
            f'`format="{format}"` needs float32, and this agent uses mixed precision. Save its weights, make it '
            "again in float32, call `load_weights(path, training_state=False)`, and export that."
        )
    if explore is not None:
        _check_explore(explore, format, spec, served)
    # Imported here, since training on JAX must not load TensorFlow.
    from kerasrl.backend.serving import Input, Servable

    actions = spec.actions
    leaves = dict(zip(input_names([leaf.name for leaf in spec.leaves]), spec.leaves))
    sets = {list(leaves)[index]: list(leaves)[mask] for index, mask in spec.observations.masks.items()}
    inputs = {
        name: Input(leaf.shape_with(None), leaf.space.dtype, leaf.dtype, _bounds(leaf), sets.get(name))
        for name, leaf in leaves.items()
    }
    mask = list(leaves)[spec.mask_leaf or 0] if masking.in_observation else None
    among = list(leaves)[actions.among.mask] if actions.among else None
    if masking.used and mask is None:
        mask = "action_mask"
        inputs[mask] = Input((None if among else actions.mask_width,), np.bool_, np.bool_, None, among)
    if spec.state_size:
        inputs["state"] = Input((spec.state_size,), np.float32, np.float32, _FINITE)
    columns: dict[str, Sequence[Any] | None] = {}
    if isinstance(table := spec.observations.space, Columns):
        ours = [name for name in inputs if name != "observation"]
        columns = dict(zip(input_names(ours + table.names)[len(ours) :], map(table.labels.get, table.names)))
    # In ONNX, an output cannot have the name of an input.
    taken = [*inputs, *columns] if format == "onnx" else []
    names = input_names(taken + ["_".join(map(str, ("action", *path))) for path in actions.leaves])[len(taken) :]
    outputs = dict(zip(names, actions.leaves))
    outputs = outputs if served.gives_action else {}

    def policy(named: dict[str, object], noise: object) -> dict[str, object]:
        observations = spec.observations.nest([named[name] for name in leaves])
        given = observations, named.get("action_mask"), named.get("state")
        action, next_state = served.act(*given, noise)
        values = actions.flatten(action)
        results = {name: values[path] for name, path in outputs.items()}
        results |= {name: served.answer(query, *given) for name, query in served.queries.items()}
        return results if next_state is None else {**results, "next_state": next_state}

    dtypes = {name: actions.leaves[path].space.dtype for name, path in outputs.items()}
    noise = (actions.gumbel_width, actions.noise_width - actions.gumbel_width)
    checkpoint.require_writable(model, path, overwrite=True)
    if format == "tf_saved_model" and files.exists(f"{path.rstrip('/')}/{checkpoint.AGENT_IN_FOLDER}"):
        raise FileExistsError(
            f"{path} holds a saved agent, which would no longer match its policy. Call `save` to replace both, or "
            "export to another folder."
        )
    with files.writing(path, make_parents=True) as staged:
        labels, exploring = (
            getattr(actions.space, "labels", None),
            None if explore is None else (explore, actions.space),
        )
        servable = Servable(policy, inputs, dtypes, noise, mask, actions.sizes, columns, labels, exploring, among)
        servable.write(staged, format)


def _check_explore(explore: float, format: str, spec: Spec, served: Served) -> None:
    _checks.number(0, 1, above=True)("explore", explore)
    space = spec.actions.space
    if format != "tf_saved_model" or not served.gives_action:
        raise ValueError('`explore` needs a SavedModel, with "action" among its outputs.')
    if not (
        spec.actions.single
        or (isinstance(space, spaces.Box) and space.dtype.kind == "f" and spec.actions.bounded.all())
    ):
        raise ValueError(f"`explore` needs Discrete actions, or a Box of floats with bounds. Received: {space}.")


def _bounds(leaf: Leaf) -> tuple[ArrayLike, ArrayLike] | None:
    """The values that `act` takes, if the leaf's type has others."""
    if leaf.columns is not None:
        return None
    if leaf.sizes is not None:
        return leaf.start, leaf.start + leaf.sizes - 1
    if leaf.space.dtype.kind == "f":
        return _FINITE
    narrows = leaf.dtype.kind == "i" and not np.can_cast(leaf.space.dtype, leaf.dtype)
    return (np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max) if narrows else None

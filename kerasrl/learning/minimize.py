"""One optimizer step on a loss."""

from collections.abc import Callable, Iterator, Sequence

import keras
from keras import ops
from keras.optimizers import Optimizer

from kerasrl import backend
from kerasrl._types import Nest, Tensor
from kerasrl.learning.count import Count
from kerasrl.learning.optimizers import Optimizers
from kerasrl.networks.added_losses import added_losses
from kerasrl.networks.layers import all_layers
from kerasrl.networks.replica import Replica


def minimize(
    optimizer: Optimizer | Optimizers,
    variables: Sequence[keras.Variable],
    loss_fn: Callable[[], Nest],
    has_aux: bool,
    when: Tensor | None,
    state: list[keras.Variable],
    networks: Sequence[keras.Layer],
) -> Nest:
    variables = list(variables)
    results = []

    def forward() -> tuple[Tensor, Nest]:
        with added_losses(trained_layers(networks, variables)) as added:
            loss, *aux = loss_fn() if has_aux else (loss_fn(),)
        if len(loss.shape):
            raise ValueError(f"Expected `loss_fn` to return a scalar. Received the shape {tuple(loss.shape)}.")
        penalties = [variable.regularizer(variable) for variable in variables if variable.regularizer]
        loss = sum(penalties + added, ops.cast(loss, "float32"))
        aux = keras.tree.map_structure(lambda x: x.tensor() if isinstance(x, Count) else x, aux)
        return optimizer.scale_loss(loss), (loss, *aux) if has_aux else loss

    def step() -> Nest:
        if variables:
            result, grads = backend.gradients(forward, variables, state)
            backend.apply(optimizer, grads, variables)
        else:
            result = forward()[1]
        results.append(result)
        return result

    def skip() -> Nest:
        # A trace has seen `step` by now. In an eager run only `loss_fn` can tell what it returns.
        shapes = results[-1] if results else forward()[1]
        return keras.tree.map_structure(lambda x: ops.zeros(x.shape, x.dtype), shapes)

    return step() if when is None else backend.when(when, step, skip, state)


def trained_layers(networks: Sequence[keras.Layer], variables: Sequence[keras.Variable]) -> Iterator[keras.Layer]:
    """Of the networks that this step trains, so that an actor does not pay its critic's penalties."""
    trained = set(map(id, variables))
    for network in networks:
        if not trained.isdisjoint(map(id, network.weights)):
            for layer in all_layers(network):
                yield from all_layers(layer.link.origin) if isinstance(layer, Replica) else [layer]

"""The part of a critic that sees the whole game (Yu et al., 2022, arXiv:2103.01955)."""

import keras
from keras import ops

from kerasrl._types import Nest, Tensor
from kerasrl.networks.defaults import NetworkFactory
from kerasrl.networks.normalizers import Moments


class CentralCritic(keras.Layer):
    """From a player's coded observation and the game's state, to what that adds to the player's own critic.

    As an addend it goes with any critic: a user's, a recurrent one, or one that shares the actor's layers.
    """

    def __init__(self, factory: NetworkFactory, size: int) -> None:
        super().__init__(name="central_critic", dtype="float32", autocast=False)
        self.moments = Moments((size,), "central_moments")
        self.network = factory.model("central_network", [1], action_width=size, second_input="central_state")
        self.built = True

    def call(self, observation: Nest, central_state: Tensor) -> Tensor:
        """Under one leading axis, or two."""
        leading = len(central_state.shape) - 1
        inputs = [observation, self.moments.standardize(central_state)]
        if leading == 1:
            return self.network(inputs)[:, 0]
        rows = keras.tree.map_structure(lambda x: ops.reshape(x, (-1, *x.shape[2:])), inputs)
        return ops.reshape(self.network(rows), (-1, central_state.shape[1]))

"""A team's `optimizer`, in the form in which Keras's callbacks look for several."""

from collections.abc import Mapping

import keras

from kerasrl._types import Tensor
from kerasrl.learning.optimizer_parts import leaves
from kerasrl.learning.optimizers import Optimizers


class TeamOptimizers:
    """The optimizers of the members that learn. Assigning `learning_rate` sets all of them."""

    __slots__ = ("_by_member",)
    built = True

    def __init__(self, by_member: Mapping[str, Optimizers]) -> None:
        self._by_member = by_member

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        found = []
        for member, own in self._by_member.items():
            for name, optimizer in own.named.items():
                # Callbacks log each rate under its optimizer's name.
                label, several = f"{member}_{name}".removesuffix("_optimizer"), leaves(optimizer)
                for index, leaf in enumerate(several):
                    leaf.name = f"{label}_{index}" if len(several) > 1 else label
                found += several
        return found

    @property
    def iterations(self) -> keras.Variable:
        return max((own.iterations for own in self._by_member.values()), key=int)

    @property
    def learning_rate(self) -> Tensor:
        """The first optimizer's."""
        return float(self.optimizers[0].learning_rate)

    @learning_rate.setter
    def learning_rate(self, value: object) -> None:
        for own in self._by_member.values():
            setattr(own, "learning_rate", value)  # noqa: B010

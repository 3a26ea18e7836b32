"""Target networks and twin critics."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import keras
import numpy as np

from kerasrl import backend
from kerasrl._types import Nest, Tensor
from kerasrl.networks.added_losses import added_losses


@dataclass
class _Link:
    """Kept out of Keras's sight, or it would count the origin's weights as the replica's."""

    origin: keras.Model
    # What takes the place of each of the origin's weights.
    stand_ins: list[keras.Variable]
    # Each of the replica's own weights, and the source's that it was made from.
    followed: list[tuple[keras.Variable, keras.Variable]] = field(default_factory=list)
    # Whether each of those sources was trainable when last seen.
    trainable: list[bool] = field(default_factory=list)


class Replica(keras.Model):
    """Runs another model's computation on weights of its own.

    Nothing is cloned through configs, so it works for subclassed models, Lambda layers and frozen parts.

    Args:
        source: The model, or a replica of it.
        rng: Makes this a twin, which is trained by itself: its trainable weights are the source's, each
            shuffled, so that they are a fresh draw from the same initial distribution. Without it, this
            is a target: a copy that no optimizer touches.
        shared: Variables of the source to use as they are.
    """

    def __init__(
        self,
        source: keras.Model,
        name: str,
        rng: np.random.Generator | None = None,
        shared: Iterable[keras.Variable] = (),
    ) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        theirs = source.link if isinstance(source, Replica) else _Link(source, source.weights)
        self.link: _Link = _Link(theirs.origin, [])
        self.is_twin = rng is not None
        kept = {id(variable) for variable in shared}
        for index, weight in enumerate(theirs.stand_ins):
            if id(weight) in kept:
                self.link.stand_ins.append(weight)
                continue
            value, trainable = weight.numpy(), rng is not None and weight.trainable
            if rng is not None and trainable:
                value = rng.permutation(value.ravel()).reshape(value.shape)
            copy = self.add_weight(
                shape=weight.shape,
                initializer="zeros",
                dtype=weight.dtype,
                trainable=trainable,
                regularizer=None if rng is None else weight.regularizer,
                constraint=weight.constraint,
                name=f"{weight.name}_{index}",
            )
            copy.assign(value)
            self.link.stand_ins.append(copy)
            self.link.followed.append((copy, weight))
            self.link.trainable.append(weight.trainable)
        self.built = True

    def call(self, inputs: Nest, training: bool = False, keywords: dict[str, Nest] | None = None) -> Nest:
        weights = self.link.origin.weights
        known = {id(weight) for weight in weights}
        seeds = [variable for variable in self.link.origin.variables if id(variable) not in known]
        pairs = list(zip(weights + seeds, self.link.stand_ins + seeds))
        # A target's penalties are not its origin's.
        with keras.StatelessScope(pairs) as scope, contextlib.nullcontext() if self.is_twin else added_losses(()):
            before = [scope.get_current_value(variable) for variable, _ in pairs]
            outputs = self.link.origin(inputs, **(keywords or {}), training=training)
        for (variable, stand_in), value in zip(pairs, before):
            if scope.get_current_value(variable) is not value:
                stand_in.assign(scope.get_current_value(variable))
        return outputs

    def follow_freezing(self) -> None:
        """Freezes or thaws a twin's weights as the source's have been."""
        now = [theirs.trainable for _, theirs in self.link.followed]
        if now == self.link.trainable:
            return
        pairs = zip(self.link.followed, self.link.trainable)
        flags = [ours.trainable if theirs.trainable == was else theirs.trainable for (ours, theirs), was in pairs]
        # A frozen model hides even its trainable weights. This sets all their flags, so it comes first.
        self.trainable = self.link.origin.trainable
        for (ours, _), flag in zip(self.link.followed, flags):
            ours.trainable = flag
        self.link.trainable = now

    def follow(self, rate: float, *, when: Tensor | None = None) -> None:
        """Moves each weight this fraction of the way to the source's, if the scalar condition `when` holds."""

        def move() -> tuple[()]:
            for ours, theirs in self.link.followed:
                exact = (isinstance(rate, int | float) and rate == 1) or "float" not in ours.dtype
                ours.assign(theirs if exact else ours + rate * (theirs - ours))
            return ()

        if when is None:
            move()
        else:
            backend.when(when, move, lambda: (), [weight for pair in self.link.followed for weight in pair])

"""Keeps what `exclude_from_weight_decay` was told, which an optimizer's config leaves out."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras

from kerasrl.backend import private
from kerasrl.backend.private import variable_key
from kerasrl.learning.optimizer_parts import leaves


class DecayExclusions:
    """The part of an agent's saved state that holds them. An optimizer that has its own keeps those."""

    def __init__(
        self,
        optimizers: Callable[[], Mapping[str, keras.Optimizer]],
        weights: Callable[[], Sequence[keras.Variable]],
    ) -> None:
        self._optimizers, self._weights = optimizers, weights

    def get_state(self) -> dict[str, object]:
        saved = {}
        for key, leaf in self._leaves().items():
            excluded, pattern = private.decay_exclusions(leaf)
            if excluded or pattern:
                positions = [i for i, weight in enumerate(self._weights()) if variable_key(leaf, weight) in excluded]
                saved[key] = {"weights": positions, "names": pattern.pattern if pattern else None}
        return {"decay_exclusions": saved} if saved else {}

    def set_state(self, state: Mapping[str, Any]) -> None:
        weights = self._weights()
        for key, leaf in self._leaves().items():
            saved = state.get("decay_exclusions", {}).get(key)
            if saved and not any(private.decay_exclusions(leaf)):
                excluded = {variable_key(leaf, weights[position]) for position in saved["weights"]}
                private.set_decay_exclusions(leaf, excluded, re.compile(saved["names"]) if saved["names"] else None)

    def _leaves(self) -> dict[str, keras.Optimizer]:
        named = self._optimizers().items()
        return {f"{name}.{index}": leaf for name, optimizer in named for index, leaf in enumerate(leaves(optimizer))}


def extend_to_twins(optimizer: keras.Optimizer, twins: Iterable[tuple[keras.Variable, keras.Variable]]) -> None:
    """Excludes each twin's weight whose source is excluded. `twins` lists them as `(copy, source)`."""
    pairs = list(twins)
    for leaf in leaves(optimizer):
        excluded, pattern = private.decay_exclusions(leaf)
        copies = {
            variable_key(leaf, copy)
            for copy, source in pairs
            if variable_key(leaf, source) in excluded or (pattern and pattern.search(source.name))
        }
        if copies - excluded:
            private.set_decay_exclusions(leaf, excluded | copies, pattern)

"""Keeps what an optimizer's variables leave out: its exclusions from weight decay, and a rate over its schedule."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras

from kerasrl.backend import private
from kerasrl.backend.private import variable_key
from kerasrl.learning.optimizer_parts import leaves
from kerasrl.learning.rates import AssignableRate


class DecayExclusions:
    """The part of an agent's saved state that holds them. An optimizer that has its own exclusions keeps those."""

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
        rates = {key: rate.assigned for key, rate in self._rates().items() if rate.assigned is not None}
        return {name: found for name, found in (("decay_exclusions", saved), ("assigned_rates", rates)) if found}

    def set_state(self, state: Mapping[str, Any]) -> None:
        for key, rate in self._rates().items():
            rate.assign(state.get("assigned_rates", {}).get(key))
        weights = self._weights()
        for key, leaf in self._leaves().items():
            saved = state.get("decay_exclusions", {}).get(key)
            if saved and not any(private.decay_exclusions(leaf)):
                excluded = {variable_key(leaf, weights[position]) for position in saved["weights"]}
                private.set_decay_exclusions(leaf, excluded, re.compile(saved["names"]) if saved["names"] else None)

    def _rates(self) -> dict[str, AssignableRate]:
        rates = {key: private.learning_rate_source(leaf) for key, leaf in self._leaves().items()}
        return {key: rate for key, rate in rates.items() if isinstance(rate, AssignableRate)}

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

"""An on-policy agent's networks, in any of their forms: two models, one with two outputs, or a recurrent one."""

import contextlib
import math
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import keras
from keras import layers, ops

from kerasrl._types import Nest, Tensor
from kerasrl.networks.central import CentralCritic
from kerasrl.networks.defaults import NetworkFactory, functional
from kerasrl.networks.given import GivenNetworks
from kerasrl.networks.layers import all_layers
from kerasrl.networks.outputs import PROBED_ITEMS, Range, flat, require_free, require_width
from kerasrl.networks.recurrent import RecurrentNetwork
from kerasrl.spaces.actions import Actions

_RANDOM_LAYERS = (layers.Dropout, layers.GaussianNoise, layers.GaussianDropout, layers.BatchNormalization)
# Logits that can lie this far apart, as after ten times a tanh, can still make a choice nearly certain.
_WIDE_LOGITS = 10


class Models(NamedTuple):
    """`network` gives both outputs in one pass. Where there is one, it is the one that runs."""

    actor: keras.Model | None
    critic: keras.Model | None
    network: keras.Model | None


class _Outputs(NamedTuple):
    policy: Tensor
    value: Tensor
    state: Tensor | None = None


class _Pass(threading.local):
    # A joint network's outputs for each observation that it has seen in this pass.
    known: list[tuple[Nest, _Outputs]] | None = None
    training: bool = False
    time: int | None = None


class ActorCritic:
    """Gets the policy's output and the value from an agent's networks, which stay the agent's layers.

    Args:
        models: Gives them as they are now, since a subclass may replace one while it builds.
    """

    def __init__(self, models: Callable[[], Models], given: GivenNetworks) -> None:
        self._models, self._given, self._pass = models, given, _Pass()
        self.central: CentralCritic | None = None
        # Which of the user's models gives the policy, and which of its outputs does.
        self._policy_source: tuple[str, keras.Model, int] | None = None
        self._value_source: tuple[str, keras.Model, int] | None = None
        self._value_first = self._critic_trains = False

    def build(
        self, factory: NetworkFactory, actions: Actions, recurrent_units: int | None, sequence_length: int | None
    ) -> Models:
        """Checks the networks that the agent was given, and returns them with those that were missing."""
        self._actions = actions
        width = PROBED_ITEMS if actions.among else len(actions.sizes) if actions.binary else actions.width
        actor, critic, network = self._models()
        if network is not None or actor is not None:
            self._check_policy(*(("actor", actor) if network is None else ("network", network)), width)
        if critic is not None:
            require_width("critic", self._given.probe("critic", critic), 1, "a value")
            self._value_source = "critic", critic, 0
        # Now, so that files hold them.
        for source in filter(None, (self._value_source, self._policy_source)):
            self._given.output_range(*source)

        if recurrent_units:
            network = RecurrentNetwork(factory, recurrent_units, width, sequence_length)
        elif network is None:
            actor, critic, network = _with_defaults(actor, critic, factory, width)
        if network is None and actor is not None and critic is not None:
            # The critic may run in training mode, unless that would change the actor.
            self._critic_trains = not set(map(id, actor.variables)) & set(map(id, critic.variables))
        found = all_layers(actor if network is None else network)
        if names := sorted({type(layer).__name__ for layer in found if _depends_on_mode(layer)}):
            warnings.warn(
                f"The actor's {' and '.join(names)} layers stay in inference mode, so Dropout is off. An on-policy "
                "actor must learn in the mode that it acted in.",
                stacklevel=2,
            )
        return Models(actor, critic, network)

    @contextlib.contextmanager
    def one_pass(self, training: bool = False, time: int | None = None) -> Iterator[None]:
        """Meanwhile a joint network runs once for each observation, whoever asks.

        With `time`, observations have the leading shape `[batch, time]`.
        """
        if training:
            self._require_usable_heads()
        state = self._pass
        outer = state.known, state.training, state.time
        state.known, state.training, state.time = [] if state.known is None else state.known, training, time
        try:
            yield
        finally:
            state.known, state.training, state.time = outer

    def policy_output(self, observation: Nest, memory: Mapping[str, Nest]) -> Tensor:
        """Logits, the mean action, or the two side by side."""
        actor, _, network = self._models()
        output = self._run(actor, observation)[0] if network is None else self._joint(observation, memory).policy
        actions = self._actions
        if actions.among:
            return _logits(output, self._policy_range(1)[:1])
        found = self._policy_range(output.shape[-1])
        if not actions.sizes:
            return found.where_bounded().to_unit(output)
        if not actions.discrete:
            edge = actions.mask_width
            means = found[edge:].where_bounded().to_unit(output[..., edge:])
            return ops.concatenate([_logits(output[..., :edge], found[:edge]), means], axis=-1)
        if output.shape[-1] < actions.width:
            # One output for each bit of a MultiBinary action.
            pair = [ops.zeros_like(output), output] if not found.spans(0, 1) else [_log(1 - output), _log(output)]
            return ops.reshape(ops.stack(pair, axis=-1), (-1, *output.shape[1:-1], actions.width))
        return _logits(output, found)

    def value(self, observation: Nest, memory: Mapping[str, Nest]) -> Tensor:
        _, critic, network = self._models()
        if network is not None:
            return self._joint(observation, memory).value[..., 0]
        return self._run(critic, observation, self._pass.training and self._critic_trains)[0][..., 0]

    def next_state(self, observation: Nest, state: Tensor) -> Tensor:
        return self._joint(observation, {"state": state}).state

    def _policy_range(self, width: int) -> Range:
        if self._policy_source is None:
            return Range.of(-math.inf, math.inf, width)
        return self._given.output_range(*self._policy_source)

    def _check_policy(self, role: str, model: keras.Model, width: int) -> None:
        outputs, actions = self._given.probe(role, model), self._actions
        if role == "network":
            self._value_first = _value_comes_first(model, outputs, width, self._given.guess)
            value, outputs = (keras.tree.flatten(outputs)[i] for i in (not self._value_first, self._value_first))
            require_width(role, value, 1, "a value as one output")
            self._value_source = role, model, int(not self._value_first)
        meanings = ["a logit or a probability for each choice"] if actions.sizes else []
        meanings += [] if actions.discrete else ["the mean action"]
        require_width(role, outputs, None if actions.among else width, ", and then ".join(meanings))
        self._policy_source = role, model, int(self._value_first)

    def _require_usable_heads(self) -> None:
        if self._value_source is not None:
            require_free(self._value_source[0], self._given.output_range(*self._value_source), "a value")
        if self._policy_source is None:
            return
        role, found = self._policy_source[0], self._given.output_range(*self._policy_source)
        logits, means = found[: self._actions.mask_width], found[self._actions.mask_width :]
        wide = logits.is_bounded & (logits.high - logits.low >= _WIDE_LOGITS)
        if not (wide | (logits.low == -math.inf) | ((logits.low == 0) & (logits.high == 1))).all():
            require_free(role, logits, "logits", "Remove the last activation, or make it a softmax.")
        if means.one_sided:
            require_free(role, means, "the mean action", "End it in a tanh, or in no activation.")

    def _joint(self, observation: Nest, memory: Mapping[str, Nest]) -> _Outputs:
        known, network = self._pass.known, self._models().network
        for seen, outputs in known or ():
            if seen is observation:
                return outputs
        if isinstance(network, RecurrentNetwork):
            outputs = _Outputs(*network(observation, **memory, training=False))
        else:
            both = self._run(network, observation)
            outputs = _Outputs(*(both[::-1] if self._value_first else both))
        if known is not None:
            known.append((observation, outputs))
        return outputs

    def _run(self, model: keras.Model, observation: Nest, training: bool = False) -> list[Tensor]:
        """Each of a model's outputs, with one axis after the observation's leading ones."""
        time = self._pass.time
        if time:
            observation = keras.tree.map_structure(lambda x: ops.reshape(x, (-1, *x.shape[2:])), observation)
        outputs = map(flat, keras.tree.flatten(self._given.call(model, observation, training=training)))
        return [ops.reshape(output, (-1, time, output.shape[-1])) if time else output for output in outputs]


def _with_defaults(
    actor: keras.Model | None, critic: keras.Model | None, factory: NetworkFactory, width: int
) -> Models:
    # Without an encoder to share, each has its own layers for sets.
    if actor is not None or critic is not None or factory.among or (factory.has_sets and not factory.has_encoder):
        if actor is None and factory.among:
            actor = factory.item_model("actor", [1], gain=0.01)
        actor = factory.model("actor", [width], gain=0.01) if actor is None else actor
        return Models(actor, factory.model("critic", [1]) if critic is None else critic, None)
    observation = factory.observation()
    features = factory.features(observation)
    policy = factory.head(width, gain=0.01)(factory.hidden(features))
    value = factory.head(1)(factory.hidden(features))
    actor, critic = functional(observation, policy, name="actor"), functional(observation, value, name="critic")
    network = None if factory.encoder is None else functional(observation, [policy, value], name="network")
    return Models(actor, critic, network)


def _value_comes_first(model: keras.Model, outputs: Nest, width: int, guess: Callable[[str], None]) -> bool:
    paths, parts = zip(*keras.tree.flatten_with_path(outputs))
    if len(parts) != 2:
        raise ValueError(
            f"Expected `network` to have two outputs, the policy's and the value. Received: {len(parts)}. "
            "For two models, pass `actor` and `critic`."
        )
    sizes = [math.prod(part.shape[1:]) for part in parts]
    if width > 1:
        return sizes[0] == 1
    names = [str(path) for path in paths] if isinstance(outputs, dict) else getattr(model, "output_names", ["", ""])
    valued = [bool(re.search("value|critic", name.lower())) for name in names]
    if isinstance(outputs, dict) and valued[0] == valued[1]:
        raise ValueError(f'Expected one output of `network` to be named "value". Received: {list(outputs)}.')
    if valued[0] == valued[1]:
        guess(
            "Both outputs of `network` are one number, so the first was assumed to be the policy's. To settle it, "
            'name the layer of the other "value".'
        )
    return valued[0] and not valued[1]


def _depends_on_mode(layer: keras.Layer) -> bool:
    # Attention layers hold a Dropout even at a rate of 0.
    return isinstance(layer, _RANDOM_LAYERS) and bool(getattr(layer, "rate", getattr(layer, "stddev", True)))


def _logits(output: Tensor, found: Range) -> Tensor:
    probabilities = (found.low == 0) & (found.high == 1)
    if probabilities.all() or not probabilities.any():
        return _log(output) if probabilities.all() else output
    return ops.where(probabilities, _log(output), output)


def _log(probabilities: Tensor) -> Tensor:
    return ops.log(ops.maximum(probabilities, 1e-30))

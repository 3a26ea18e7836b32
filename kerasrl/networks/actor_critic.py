"""An on-policy agent's networks, in any of their forms: two models, one with two outputs, or a recurrent one."""

import math
import re
import threading
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers, ops

from kerasrl.networks.defaults import NetworkFactory, functional
from kerasrl.networks.layers import all_layers
from kerasrl.networks.outputs import Range, find_range, flat, require_width
from kerasrl.networks.recurrent import RecurrentNetwork

_RANDOM_LAYERS = (layers.Dropout, layers.GaussianNoise, layers.GaussianDropout, layers.BatchNormalization)


class Pass(threading.local):
    """While `outputs` is a list, a joint network runs once for each observation, whoever asks.

    With `time`, observations have the leading shape `[batch, time]`.
    """

    outputs: list[tuple[Any, Any]] | None = None
    training: bool = False
    time: int | None = None


@dataclass
class Form:
    """How to get the policy's output and the value from an agent's networks.

    Attributes:
        actions: The agent's description of its actions.
        output_range: Of the actor's output.
        value_first: Whether a user's joint network returns the value before the policy.
        critic_trains: Whether the critic may run in training mode: not if that would change the actor.
    """

    actions: Any
    output_range: Range
    value_first: bool = False
    critic_trains: bool = False

    def policy_output(self, agent: keras.Model, observation: Any, memory: dict[str, Any]) -> Any:
        """Logits, or the mean action."""
        if agent.network is None:
            output = _run(agent, agent.actor, observation)[0]
        else:
            output = self._joint(agent, observation, memory)[0]
        found, actions = self.output_range, self.actions
        if not actions.discrete:
            return found.to_unit(output) if found.bounded else output
        if output.shape[-1] < actions.width:
            # One output for each bit of a MultiBinary action.
            pair = [ops.zeros_like(output), output] if not found.spans(0, 1) else [_log(1 - output), _log(output)]
            return ops.reshape(ops.stack(pair, axis=-1), (-1, *output.shape[1:-1], actions.width))
        return _log(output) if found.spans(0, 1) else output

    def value(self, agent: keras.Model, observation: Any, memory: dict[str, Any]) -> Any:
        if agent.network is not None:
            return self._joint(agent, observation, memory)[1][..., 0]
        training = agent._pass.training and self.critic_trains
        return _run(agent, agent.critic, observation, training)[0][..., 0]

    def next_state(self, agent: keras.Model, observation: Any, state: Any) -> Any:
        return self._joint(agent, observation, {"state": state})[2]

    def _joint(self, agent: keras.Model, observation: Any, memory: dict[str, Any]) -> Any:
        known = agent._pass.outputs
        for seen, outputs in known or ():
            if seen is observation:
                return outputs
        if memory:
            outputs = agent.network(observation, **memory, training=False)
        else:
            outputs = _run(agent, agent.network, observation)
            outputs = outputs[::-1] if self.value_first else outputs
        if known is not None:
            known.append((observation, outputs))
        return outputs


def build(agent: keras.Model, factory: NetworkFactory, actions: Any) -> Form:
    """Checks the networks that the agent was given, and makes the others."""
    width = len(actions.sizes) if actions.discrete and actions.binary else actions.width
    meaning = "a logit or a probability for each choice" if actions.discrete else "the mean action"
    form = Form(actions, Range.of(-math.inf, math.inf, width))
    given = "network" if agent.network is not None else "actor" if agent.actor is not None else None
    if given:
        model = getattr(agent, given)
        outputs = agent._probe(given, model)
        if given == "network":
            form.value_first = _value_comes_first(model, outputs, width)
            require_width("network", keras.tree.flatten(outputs)[not form.value_first], 1, "a value as one output")

        def pick(outputs: Any) -> Any:
            return keras.tree.flatten(outputs)[form.value_first] if given == "network" else outputs

        require_width(given, pick(outputs), width, meaning)
        example = agent._example()
        form.output_range = find_range(lambda: flat(pick(agent.call_network(model, example))), model.weights)
    if agent.critic is not None:
        require_width("critic", agent._probe("critic", agent.critic), 1, "a value")

    if agent.recurrent_units:
        agent.network = RecurrentNetwork(factory, agent.recurrent_units, width)
    elif agent.network is None:
        _make_missing(agent, factory, width)
    if agent.network is None:
        form.critic_trains = not {id(v) for v in agent.actor.variables} & {id(v) for v in agent.critic.variables}
    if names := _random_layers(agent.actor if agent.network is None else agent.network):
        agent._runtime.warn_once(
            f"The actor's {' and '.join(names)} layers stay in inference mode, so Dropout is off. An on-policy "
            "actor must learn in the mode that it acted in."
        )
    return form


def _run(agent: keras.Model, model: keras.Model, observation: Any, training: bool = False) -> list[Any]:
    """Each of a model's outputs, with one axis after the observation's leading ones."""
    time = agent._pass.time
    if time:
        observation = keras.tree.map_structure(lambda x: ops.reshape(x, (-1, *x.shape[2:])), observation)
    outputs = map(flat, keras.tree.flatten(agent.call_network(model, observation, training=training)))
    return [ops.reshape(output, (-1, time, output.shape[-1])) if time else output for output in outputs]


def _make_missing(agent: keras.Model, factory: NetworkFactory, width: int) -> None:
    if agent.actor is None and agent.critic is None:
        observation = factory.observation()
        features = factory.features(observation)
        policy = factory.head(width, gain=0.01)(factory.hidden(features))
        value = factory.head(1)(factory.hidden(features))
        agent.actor = functional(observation, policy, name="actor")
        agent.critic = functional(observation, value, name="critic")
        if factory.encoder is not None:
            agent.network = functional(observation, [policy, value], name="network")
    elif agent.actor is None:
        agent.actor = factory.model("actor", width, gain=0.01)
    elif agent.critic is None:
        agent.critic = factory.model("critic", 1)


def _value_comes_first(model: keras.Model, outputs: Any, width: int) -> bool:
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
    return valued[0] and not valued[1]


def _random_layers(model: keras.Model) -> list[str]:
    return sorted({type(layer).__name__ for layer in all_layers(model) if isinstance(layer, _RANDOM_LAYERS)})


def _log(probabilities: Any) -> Any:
    return ops.log(ops.maximum(probabilities, 1e-30))

"""How an agent comes by its layers and its parts: from spaces, or from a config."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Self, cast

import gymnasium
import keras
import numpy as np

from kerasrl import backend
from kerasrl.acting.policy import Policy
from kerasrl.acting.predictor import Predictor
from kerasrl.acting.step_recorder import StepRecorder
from kerasrl.agents import settings
from kerasrl.agents.assignments import Assignments
from kerasrl.agents.config import Config
from kerasrl.agents.normalizing import Normalizers
from kerasrl.agents.open_settings import OpenSettings
from kerasrl.backend import private
from kerasrl.backend.private_layers import noting_additions, replace_layers
from kerasrl.envs.access import Access
from kerasrl.experience.datasets import Dataset
from kerasrl.experience.past import PastSelves
from kerasrl.experience.replay import ReplayBuffer
from kerasrl.fitting.parts import Parts
from kerasrl.learning.clock import Clock
from kerasrl.learning.cloning import CloningRegularizer
from kerasrl.learning.compiler import Compiler
from kerasrl.learning.learner import Learner
from kerasrl.learning.masking import Masking
from kerasrl.learning.memory import Memory
from kerasrl.learning.minibatches import SEQUENCE_LENGTH
from kerasrl.learning.scaling import Scaling
from kerasrl.learning.updates import Training
from kerasrl.networks.defaults import NetworkFactory, Shape
from kerasrl.networks.given import GivenNetworks
from kerasrl.networks.layers import all_layers
from kerasrl.networks.normalizers import ObservationCoder, RewardScaler
from kerasrl.networks.states import StateLayout
from kerasrl.saving.checkpoint import RunFiles
from kerasrl.spaces.config import as_gymnasium, from_config, to_config
from kerasrl.spaces.extras import CENTRAL, NEXT_CENTRAL, Extras
from kerasrl.spaces.spec import Spec


class Building(OpenSettings):
    observation_space: Any
    action_space: Any

    # What the two families override.

    _DEFAULT_NUM_ENVS = 1
    _ON_POLICY = False

    def _make_memory(self, training: Training, policy: Policy) -> Memory:
        raise TypeError(f"{type(self).__name__} must subclass `OffPolicyAgent` or `OnPolicyAgent`.")

    def _refuse_guesses(self) -> None:
        self._given.refuse_guesses()

    def _replay(self) -> ReplayBuffer | None:
        return None

    def _has_central_critic(self) -> bool:
        return False

    def _limited(self) -> list[str]:
        """The entries of `info` that have limits."""
        return []

    def _extra_spaces(self) -> Mapping[str, gymnasium.Space]:
        return self.extras or {}

    def _build_first_layers(self) -> None:
        """Makes what comes before the algorithm's own networks."""

    def _sequence_length(self) -> int:
        return SEQUENCE_LENGTH

    # Making the parts.

    def _make_first_parts(self, seed: int) -> None:
        """Those that need no spaces."""
        self._compiler = Compiler(functools.partial(all_layers, self))
        self._clock = Clock(seed, functools.partial(settings.schedules, type(self), vars(self)))
        self._assignments = Assignments(vars(self), functools.partial(setattr, self))
        self._given, self._access = GivenNetworks(), Access()
        self._learner, self._checkpoints = Learner(self, self._clock, self._compiler), RunFiles()
        self._parts: Parts | None = None
        # The two settings as they were given, once the attributes hold what they came to.
        self._asked_normalizers: Normalizers | None = None

    def _finish_construction(
        self, args: tuple[object, ...], kwargs: dict[str, object], assigned: Mapping[str, object] | None = None
    ) -> None:
        names = list(inspect.signature(type(self).__init__).parameters)[1:]
        self._assignments.arguments, self._assignments.recording = dict(zip(names, args)) | kwargs, True
        for name, value in (assigned or {}).items():
            setattr(self, name, value)
        # A central critic has to see a game first.
        if self.observation_space is not None and self.action_space is not None and not self._has_central_critic():
            self._build_for(Spec(self.observation_space, self.action_space), "the constructor")

    def _build_for(self, theirs: Spec, source: str) -> Parts:
        """Builds the agent for these spaces, or checks that it was built for them."""
        backend.require_usual_settings()
        with self._compiler.lock:
            if self._parts is not None:
                self._spec.require_match(theirs, source)
                self._learner.follow_layer_numbers()
                return self._parts
            ours = Spec(
                theirs.observations.space if self.observation_space is None else self.observation_space,
                theirs.actions.space if self.action_space is None else self.action_space,
                theirs.central if self._has_central_critic() else None,
                choose_from=getattr(self, "choose_from", None),
            )
            if self.max_items is not None and not ours.sets:
                raise ValueError(f"`max_items` applies to a `spaces.Sequence`. Received: {ours.observations.space}.")
            ours.require_match(theirs, source)
            if self._has_central_critic() and ours.central is None:
                raise ValueError(
                    f"An agent with `central_critic` is built for a PettingZoo game, and not for {source}."
                )
            self.check_actions(ours.actions)
            if self.use_action_mask is True and not ours.actions.sizes:
                raise ValueError(f"`use_action_mask` applies to discrete actions. Received: {ours.actions.space}.")
            with self._unbuilt_on_failure():
                self._assignments.recording = False
                self._build_layers(ours)
                parts = self._make_last_parts()
                self._learner.watch_layer_numbers()
                if self.compiled:
                    self._learner.build_optimizers()
                self._assignments.recording = True
            return parts

    def _build_for_dataset(self, data: Any) -> None:
        """A `Dataset` is brought into any spaces that the agent has. A Minari dataset must have the same."""
        if isinstance(data, Dataset) and self._parts is None:
            given = zip((self.observation_space, self.action_space), (data.observation_space, data.action_space))
            observations, actions = (theirs if ours is None else ours for ours, theirs in given)
            self._build_for(Spec(observations, actions), "the dataset")
        elif hasattr(data, "iterate_episodes"):
            names = ("observation_space", "action_space")
            self._build_for(Spec(*(as_gymnasium(name, getattr(data, name)) for name in names)), "the dataset")

    def _build_layers(self, spec: Spec) -> None:
        """Keras names a file's groups by the order of these, so that order is part of the format."""
        central = {} if spec.central is None else dict.fromkeys((CENTRAL, NEXT_CENTRAL), spec.central)
        self._spec, spec.extras = spec, Extras({**self._extra_spaces(), **central}, self._limited())
        spec.max_items = self.max_items or spec.max_items
        self.observation_space, self.action_space = spec.observations.space, spec.actions.space
        with self._compiler.devices.scope():
            codings = self._given.wire(spec, self.scale_images)
            chosen = asked = self._normalizers()
            left = [name for name, value in asked._asdict().items() if value == "auto"]
            self._given.auto_settings = (self._given.saved or {}).get("auto_settings", left)
            if self._asked_normalizers is None:
                # Any layer so far is the user's.
                keeps_inputs = any(layer is not self.activation for layer in self.layers)
                chosen = asked.resolved(spec.leaves, codings, keeps_inputs, self.needs_reward_units)
                self._asked_normalizers = asked
            self._coder = ObservationCoder(spec.observations, codings, chosen.normalize_observations)
            self._reward_scaler = RewardScaler() if chosen.normalize_rewards else None
            with self._given.building(self._coder):
                self.build(None)
            if asked.normalize_observations == "auto" and not self._factory.has_coded_inputs:
                # A subclass made all of its networks itself.
                chosen = chosen._replace(normalize_observations=False)
                self._coder.set_normalizing(False)
            self.__dict__.update(chosen._asdict())

    def _shape(self) -> Shape:
        centered = "normalize_observations" in self.auto_settings and bool(self._coder.moments)
        random_biases = centered and not self._ON_POLICY
        return Shape(self.hidden_units, self.default_hidden_units, self.activation, self._ON_POLICY, random_biases)

    def _build_own_networks(self) -> None:
        targets = copy.copy(self._learner.targets)
        with noting_additions(self) as remove:
            self.build_networks()
            self.encoder = self._factory.encoder
        self.__dict__["_before_networks"] = remove, targets

    def _build_networks_anew(self) -> None:
        """The parts stay, since a `fit` may hold them."""
        remove, targets = self._before_networks
        self._learner.targets, self._factory.shape = copy.copy(targets), self._shape()
        self._assignments.recording = False
        with remove(), self._compiler.devices.scope():
            self._build_own_networks()
        self._assignments.recording = True
        self._learner.watch_layer_numbers()
        if self.compiled:
            self._learner.build_optimizers()

    def _normalizers(self) -> Normalizers:
        return Normalizers(self.normalize_observations, self.normalize_rewards)

    def _adopt_normalizers(self, observations: bool | str, rewards: bool) -> None:
        """Before a file is loaded: settings that were left open take the file's."""
        before = self._normalizers()
        self._asked_normalizers = asked = self._asked_normalizers or before
        chosen = asked.for_file(Normalizers(observations, rewards))
        self.__dict__.update(chosen._asdict())
        if self._parts is not None and chosen != before:
            with self._compiler.devices.scope():
                if chosen.normalize_observations != before.normalize_observations:
                    self._coder.set_normalizing(chosen.normalize_observations)
                self._set_reward_scaler((self._reward_scaler or RewardScaler()) if chosen.normalize_rewards else None)

    @contextlib.contextmanager
    def _normalizers_kept_on_failure(self) -> Iterator[None]:
        if self._parts is None:
            yield
            return
        before, moments, scaler = self._normalizers(), list(self._coder.moments), self._reward_scaler
        try:
            yield
        except BaseException:
            if self._normalizers() != before:
                self.__dict__.update(before._asdict())
                self._coder.set_normalizing(before.normalize_observations, moments)
                self._set_reward_scaler(scaler)
            raise

    def _set_reward_scaler(self, scaler: RewardScaler | None) -> None:
        replace_layers(self, "_reward_scaler", scaler, private.inner_layers(self).index(self._coder) + 1)
        self._built_parts().scaling.scaler = scaler
        self._compiler.forget()

    def _make_last_parts(self) -> Parts:
        spec, learner, scaling = self._spec, self._learner, Scaling(self._coder, self._reward_scaler)
        takes_previous = "previous" in inspect.signature(self.policy_step).parameters
        if takes_previous and "previous" in spec.extras.leaves:
            raise ValueError('`extras` names "previous", which this policy takes too. Give it under another key.')
        states = StateLayout(self.initial_state(1), spec.actions if takes_previous else None, scaling.scale_rewards)
        spec.state_size = states.size
        regularizer = CloningRegularizer(learner, spec, scaling, states, self._sequence_length() if states.size else 1)
        training = Training(spec, states, learner, scaling, Masking(spec, self), regularizer)
        policy = Policy(training, clips=not (self._ON_POLICY or spec.actions.discrete))
        memory = self._make_memory(training, policy)
        policy.is_warming_up = memory.is_warming_up
        self._predictor = Predictor(policy, training.masking, self._clock.user_rng)
        self._step_recorder = StepRecorder(policy, training.masking, self._predictor if self._ON_POLICY else None)
        past = PastSelves(lambda: [np.array(weight) for weight in self.get_weights()])
        self._parts = Parts(**vars(training), clock=self._clock, policy=policy, memory=memory, past=past)
        return self._parts

    @contextlib.contextmanager
    def _unbuilt_on_failure(self) -> Iterator[None]:
        """If the block builds the agent and then fails, the agent is as it was before."""
        if self._parts is not None:
            yield
            return
        undo, targets, learner = private.undo_changes(self), copy.copy(self._learner.targets), self._learner
        try:
            yield
        except BaseException:
            undo()
            learner.targets, learner.optimizers = targets, None
            self._given.saved, self._assignments.recording = None, True
            self._compiler.forget()
            if (replay := self._replay()) is not None:
                replay.storage = None
            raise

    def _built_parts(self) -> Parts:
        if self._parts is None and self._has_central_critic():
            raise ValueError("An agent with `central_critic` is built by its first game. Call `fit` first.")
        if self._parts is None:
            raise ValueError(
                "The agent does not know its spaces yet. Call `fit` first, or pass `observation_space` and "
                "`action_space` to the constructor."
            )
        return self._parts

    # What Keras calls.

    def build(self, input_shape: object) -> None:
        if "_spec" not in vars(self):
            self._built_parts()
        encoder = self._given.models["encoder"]
        if encoder is not None:
            self.probe_network("encoder")
        rng, among = self._clock.network_rng(), self._spec.actions.among
        self._factory = NetworkFactory(self._coder, encoder, self._given.arguments, self._shape(), rng, among)
        self._build_first_layers()
        self._build_own_networks()

    def get_config(self) -> dict[str, Any]:
        own, record = vars(self), self._assignments
        if getattr(type(self).__init__, "takes_every_setting", False):
            arguments = {name: own[name] for name in settings.settings_of(cast(type, type(self)))}
            arguments |= {**self._given.models, "seed": self.seed, "name": self.name}
        else:
            # What a subclass's own constructor passes up is its business, and must not be passed twice.
            arguments = record.arguments
        assigned = record.assigned() | {name: own[name] for name in record.before_build if name in own}
        if self.built and arguments is record.arguments:
            assigned |= self._normalizers()._asdict()
        return Config(arguments, assigned, self._given.readings() if self.built else None).to_dict()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Mapping[str, object] | None = None) -> Self:
        return cls._from_saved(config, custom_objects)

    @classmethod
    def _from_saved(cls, config: Mapping[str, Any], custom_objects: Mapping[str, object] | None = None) -> Self:
        arguments, assigned, readings = Config.from_dict(config, custom_objects)
        # Not `cls(...)`, which would build the agent before it has the readings.
        agent: Self = type.__call__(cls, **arguments)
        agent._given.saved = readings
        if readings is not None or config.get("format_version", 3) < 3:
            # Before format 3, what a subclass's constructor left out was off.
            held: list[Any] = [assigned.get(name, getattr(agent, name)) for name in Normalizers._fields]
            agent._adopt_normalizers(*(False if value == "auto" else value for value in held))
        with agent._with_saved_settings({"format_version": config.get("format_version", 3)}, training_state=True):
            agent._finish_construction((), arguments, assigned)
        return agent

    def get_build_config(self) -> dict[str, Any] | None:
        if not self.built:
            return None
        return {"spaces": [to_config(space) for space in self._spec.all_spaces]}

    def build_from_config(self, config: dict[str, Any]) -> None:
        self._build_for(Spec(*map(from_config, config["spaces"])), "the file")

    def get_compile_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object(self._learner.compile_arguments()) if self.compiled else {}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))


class AgentMember:
    """An agent as `fit` and `evaluate` see it."""

    def __init__(self, agent: Building) -> None:
        self.agent, self.parts, self.learner = agent, agent._parts, agent._learner
        self.default_num_envs, self.has_central_critic = agent._DEFAULT_NUM_ENVS, agent._has_central_critic()
        self.learns_from_unrolls = bool(getattr(agent, "learns_from_unrolls", False))

    def build_for(self, theirs: Spec, source: str) -> Parts:
        return self.agent._build_for(theirs, source)

    def build_for_dataset(self, dataset: Dataset) -> Parts:
        self.agent._build_for_dataset(dataset)
        return self.agent._built_parts()

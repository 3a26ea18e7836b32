"""`Team`: several agents that play one game, each its own players."""

import contextlib
import copy
import functools
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import h5py
import keras
import numpy as np

from kerasrl import _checks
from kerasrl._types import Nest
from kerasrl.acting.predictor import Predictor
from kerasrl.agents.agent import Agent
from kerasrl.agents.building import AgentMember
from kerasrl.agents.fittable import FittableModel
from kerasrl.envs.access import Access, Environments
from kerasrl.envs.games.roster import member_for
from kerasrl.fitting.parts import Members
from kerasrl.learning.clock import Clock
from kerasrl.learning.given_optimizers import as_optimizer
from kerasrl.learning.optimizer_parts import clone
from kerasrl.learning.team_optimizers import TeamOptimizers
from kerasrl.saving import container, sharing
from kerasrl.saving.checkpoint import RunFiles
from kerasrl.saving.container import File, WriteData
from kerasrl.saving.replay_file import GROUP
from kerasrl.saving.state import Header, Store


@keras.saving.register_keras_serializable("kerasrl")
class Team(FittableModel):
    """Agents of any algorithms that learn side by side in a PettingZoo game.

    Example:

    ```python
    team = kerasrl.Team({"adversary": kerasrl.PPO(), "agent": kerasrl.DQN()})
    team.compile()
    team.fit(simple_tag_v4.parallel_env, steps=1_000_000)
    team.agents["agent"].export("prey")
    ```

    Args:
        agents: By a player's name, or by the name before its `_0`, for all such players. An agent with
            `trainable = False` plays its best and does not learn. A member may also be "random", or a function
            of `(observation, action_mask)`.
        seed: Covers the games and random members. None follows the agents' seeds.
        name: The model's name.
    """

    _NOUN = "team"

    def __init__(self, agents: Mapping[str, object], *, seed: int | None = None, name: str | None = None) -> None:
        members = _checked_members(agents)
        super().__init__(name=name)
        # In proxies, which Keras does not look into. Each agent saves itself, with its own checks.
        self._members = types.MappingProxyType(members)
        self._agents = types.MappingProxyType({key: m for key, m in members.items() if isinstance(m, Agent)})
        if seed is None:
            seed = int(np.random.default_rng([agent.seed for agent in self._agents.values()]).integers(2**31))
        self._clock = Clock(_checks.integer(0)("seed", seed), dict)
        self._checkpoints = RunFiles()
        self._keeps_freezing = False
        self._access = Access()
        self._acting = _Acting()
        self.built = True

    @property
    def agents(self) -> Mapping[str, Any]:
        """The members, by name."""
        return self._members

    @property
    def envs(self) -> Environments:
        """The games of the running `fit`."""
        return self._access.envs

    @property
    def steps(self) -> int:
        """The decisions that its members have learned from."""
        return self._clock.steps

    def compile(
        self, optimizer: object = None, *, jit_compile: bool | str | None = None, run_eagerly: bool | None = None
    ) -> None:
        """Compiles each agent. It changes only what it is given, and agents start with their tuned optimizers.

        Args:
            optimizer: A copy of it replaces each agent's.
            jit_compile: Set for every agent.
            run_eagerly: Likewise.
        """
        shared = None if optimizer is None else as_optimizer("optimizer", optimizer)
        # Before any agent changes.
        _checks.optional(_checks.one_of("auto", False, True))("jit_compile", jit_compile)
        _checks.optional(_checks.flag)("run_eagerly", run_eagerly)
        for agent in self._agents.values():
            if not agent.compiled:
                agent.compile()
            if shared is not None:
                agent.optimizer = clone(shared)
            for setting, value in {"jit_compile": jit_compile, "run_eagerly": run_eagerly}.items():
                if value is not None:
                    setattr(agent, setting, value)
        self.compiled, self.stop_training = True, False

    def act(
        self,
        observations: Mapping[Hashable, Nest],
        *,
        deterministic: bool = True,
        action_mask: Mapping[Hashable, object] | None = None,
        reward: Mapping[Hashable, float] | None = None,
    ) -> dict[Hashable, Nest]:
        """An action for each player in `observations`. Masks, rewards and recurrent states are by player too."""
        if not isinstance(observations, Mapping):
            raise TypeError(f"Expected `observations` to be a dict by player. Received: {observations!r:.100}.")
        masks, rewards = action_mask or {}, reward or {}
        return {
            player: self._act(player, seen, masks.get(player), deterministic, rewards.get(player))
            for player, seen in observations.items()
        }

    def reset_state(self) -> None:
        """Tells `act` that a new episode starts."""
        self._acting.predictors.clear()

    def get_weights(self) -> list[np.ndarray]:
        """Of each agent in turn."""
        return [weight for agent in self._agents.values() for weight in agent.get_weights()]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Of each agent in turn."""
        if len(weights) != len(self.weights):
            raise ValueError(f"Expected {len(self.weights)} weights, as from `get_weights`. Received: {len(weights)}.")
        start = 0
        for agent in self._agents.values():
            agent.set_weights(weights[start : start + len(agent.weights)])
            start += len(agent.weights)

    def summary(self, *args: object, **kwargs: object) -> None:
        """Of each agent in turn."""
        for agent in self._agents.values():
            agent.summary(*args, **kwargs)

    def export(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError("Each member is served on its own. Call `team.agents[name].export(path)`.")

    def predict(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError("Call `team.act` with a dict by player, or `team.agents[name].predict` with a batch.")

    def _as_members(self) -> Members:
        scripts = {key: member for key, member in self._members.items() if key not in self._agents}
        return Members({key: AgentMember(agent) for key, agent in self._agents.items()}, scripts, self._clock)

    def status_logs(self) -> dict[str, float]:
        """Each agent's, under its name."""
        logs = {key: {"steps": agent.steps, **agent.status_logs()} for key, agent in self._agents.items()}
        return {f"{key}_{name}": value for key, own in logs.items() for name, value in own.items()}

    def _act(self, player: Hashable, observation: Nest, mask: object, deterministic: bool, reward: object) -> Nest:
        if (key := member_for(player, self._members)) is None:
            raise ValueError(f"No member of the team plays {player!r}. The members are {list(self._members)}.")
        member = self._members[key]
        if isinstance(member, str):
            raise ValueError(f"{player!r} plays at random. Leave it out, and sample from `env.action_space(player)`.")
        if not isinstance(member, Agent):
            in_observation = observation.get("action_mask") if isinstance(observation, Mapping) else None
            return member(observation, in_observation if mask is None else mask)
        parts = member._built_parts()
        with parts.learner.compiler.lock:
            parts.learner.follow_layer_numbers()
            if player not in self._acting.predictors:
                self._acting.predictors[player] = Predictor(parts.policy, parts.masking, self._clock.user_rng)
            return self._acting.predictors[player].act(
                observation, mask, deterministic, reward if parts.states.has_previous else None
            )

    # Its file. Where an agent's has its replay, this has a group for each agent, with all of its `.weights.h5`.

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for agent in self._agents.values():
                stack.enter_context(agent._locked())
            yield

    def _facts(self) -> dict[str, object]:
        return {"Team": {key: type(agent).__name__ for key, agent in self._agents.items()}}

    def _write_policy(self, folder: Path) -> NoReturn:
        raise ValueError("Expected a path that ends in .keras. A folder holds one policy, and a team has several.")

    def _write_state(self, store: Store, include_data: bool | None) -> Header:
        return {"members": list(self._agents), "state": self._clock.get_state(), "shared": self._shared_weights()}

    def _data_writer(self, include_data: bool | None) -> WriteData:
        def write(file: h5py.Group) -> None:
            for name, agent in self._groups().items():
                container.write_group(agent, file.create_group(name), include_data, agent._data_writer(include_data))

        return write

    def _has_weights_in_data(self) -> bool:
        return True

    def _load(self, file: File, training_state: bool, keeps_freezing: bool) -> None:
        self._require_fit(file.header, file.path)
        assert file.data is not None
        with self._loading_agents(file.data, file.path, training_state, keeps_freezing):
            if file.header.get("shared") not in (None, self._shared_weights()):
                raise ValueError(
                    f"The agents in {file.path} share other layers with each other than this team's do. Make the team "
                    "as it was made, or open a .keras file with `kerasrl.load_agent`."
                )
            if training_state:
                self._checkpoints.read_position(file.store, file.header)
                self._clock.set_state(file.header["state"])
        if training_state and all(agent.compiled for agent in self._agents.values()):
            self.compile()

    def _read_state(self, store: Store, header: Header) -> None:
        self._require_fit(header, "This file")
        self._clock.set_state(header["state"])
        self._keeps_freezing = not container.is_loading_model(store)

    def _read_data(self, group: h5py.Group) -> None:
        with self._loading_agents(group, "the file", True, self._keeps_freezing):
            pass

    def _require_fit(self, header: Header, path: str) -> None:
        if "members" not in header:
            raise ValueError(f"{path} holds one agent. Load it into a member: `team.agents[name].load_weights`.")
        if set(header["members"]) != set(self._agents):
            raise ValueError(
                f"{path} holds the agents {header['members']}, and this team has {list(self._agents)}. "
                "Give it the same members."
            )

    @contextlib.contextmanager
    def _loading_agents(
        self, data: h5py.Group, path: str, training_state: bool, keeps_freezing: bool
    ) -> Iterator[None]:
        """If one of them or the block fails, all are as they were."""
        with container.blame(path):
            pairs = [(a, container.read_group(data[name], path, training_state)) for name, a in self._groups().items()]
        with contextlib.ExitStack() as stack:
            for agent, file in pairs:
                stack.enter_context(agent._loading(file, training_state, keeps_freezing))
            yield
            for agent, file in pairs:
                agent._load_replay(file)

    def _groups(self) -> dict[str, Agent]:
        """By number, since a name may be any text."""
        return {f"{GROUP}/{number}": self._agents[key] for number, key in enumerate(sorted(self._agents))}

    def _shared_weights(self) -> list[list[int]]:
        """The position of each weight that is in the team twice, and of its first place."""
        first: dict[int, int] = {}
        weights = enumerate(weight for agent in self._groups().values() for weight in agent.weights)
        return [[i, first[id(weight)]] for i, weight in weights if first.setdefault(id(weight), i) != i]

    # What Keras and its callbacks use.

    @property
    def weights(self) -> list[keras.Variable]:
        return [weight for agent in self._agents.values() for weight in agent.weights]

    @property
    def metrics(self) -> list[keras.Metric]:
        return [metric for agent in self._agents.values() for metric in agent.metrics]

    def __getattr__(self, name: str) -> Any:
        # Not a property, which Keras would try to save.
        if name != "optimizer" or "_acting" not in vars(self):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        learning = {key: agent._learner.optimizers for key, agent in self._agents.items() if agent.trainable}
        built = {key: optimizers for key, optimizers in learning.items() if optimizers is not None}
        return TeamOptimizers(built) if built else None

    def __setattr__(self, name: str, value: object) -> None:
        if "_acting" in vars(self) and name in ("optimizer", "trainable", "jit_compile", "run_eagerly", "loss"):
            raise AttributeError(f"Set `{name}` on a member, as in `team.agents[name].{name}`.")
        super().__setattr__(name, value)

    def get_config(self) -> dict[str, Any]:
        for key, member in self._members.items():
            if not isinstance(member, Agent | str) and keras.saving.get_registered_name(member) == member.__name__:
                raise ValueError(
                    f'The member "{key}" is a function, which a file cannot hold. Register it with '
                    "`keras.saving.register_keras_serializable`, or use `save_weights`."
                )
        agents: list[Any] = [
            [key, keras.saving.serialize_keras_object(member)] for key, member in self._members.items()
        ]
        networks = {
            f"{number} {name}": value
            for number, (key, config) in enumerate(agents)
            if (agent := self._agents.get(key)) is not None
            for name, value in (agent._assignments.arguments | agent._given.models).items()
            if isinstance(value, keras.Layer) and name in config["config"]
        }
        shared = sharing.find_shared_layers(networks)
        return {"agents": agents, "shared_layers": shared, "seed": self._clock.seed, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Mapping[str, object] | None = None) -> Self:
        load = functools.partial(keras.saving.deserialize_keras_object, custom_objects=custom_objects)
        members, shared = copy.deepcopy(config["agents"]), config.get("shared_layers", [])
        # Networks that have layers in common are made first, and their agents get them as they are.
        places = {place[0]: place[0].split(" ") for entry in shared for place in entry.values()}
        networks = {key: load(members[int(number)][1]["config"][name]) for key, (number, name) in places.items()}
        for key, network in sharing.share_layers(networks, shared).items():
            number, name = places[key]
            members[int(number)][1]["config"][name] = network
        return cls({key: load(member) for key, member in members}, seed=config["seed"], name=config["name"])

    def get_compile_config(self) -> dict[str, Any]:
        return {"compiled": True} if self.compiled else {}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile()


class _Acting:
    """The episode that `act` plays for each player."""

    def __init__(self) -> None:
        self.predictors: dict[Hashable, Predictor] = {}


def _checked_members(agents: object) -> dict[str, Any]:
    example = '{"adversary": kerasrl.PPO(), "agent": kerasrl.DQN()}'
    if not isinstance(agents, Mapping) or not any(isinstance(member, Agent) for member in agents.values()):
        raise TypeError(f"Expected `agents` to be like {example}. Received: {agents!r:.200}.")
    members = {str(key): member for key, member in agents.items()}
    for key, member in members.items():
        is_function = callable(member) and not isinstance(member, type | keras.Layer)
        if not (isinstance(member, Agent) or is_function or (isinstance(member, str) and member == "random")):
            raise TypeError(
                f'Expected the member "{key}" to be an agent, "random" or a function. Received: {member!r}.'
            )
        if key in ("", "val") or key.startswith("val_"):
            raise ValueError(f'A member cannot be named "{key}", since its name starts its logs. Rename the player.')
        if isinstance(member, Agent) and sum(other is member for other in members.values()) > 1:
            raise ValueError(
                f'The agent of "{key}" is in the team twice. To share one, give its players names that differ only in '
                'a number, as "agent_0" and "agent_1" do, and name the member "agent".'
            )
    return members

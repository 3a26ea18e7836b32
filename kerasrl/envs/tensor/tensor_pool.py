"""A `TensorEnv` as a pool: a compiled call for each step. Evaluation uses it, and so may `fit`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl import _checks, backend
from kerasrl._types import Nest, Tensor
from kerasrl.envs.access import EnvCall, run_here
from kerasrl.envs.pool import End, Pool, TimeStep
from kerasrl.envs.tensor.dry_run import dry_run
from kerasrl.envs.tensor.jax_envs import JaxEnv, as_tensor_env
from kerasrl.envs.tensor.simulator import Episodes, Outcome, Simulator, narrowed
from kerasrl.spaces.config import as_gymnasium
from kerasrl.spaces.spec import Spec, as_rewards

_COMPILED_AS_IT_IS = "An environment of another library is compiled as it is. Change it between two `fit`s."


class Running(NamedTuple):
    """All that passes from one compiled call to the next."""

    episodes: Episodes
    seed: Tensor


class TensorPool(Pool):
    """All copies step together.

    Args:
        restarts: Whether ended episodes are reset.

    Attributes:
        simulator, running: Set by `reset`. `running` holds arrays.
    """

    def __init__(self, env: object, num_envs: int, max_steps: int | None, restarts: bool = True) -> None:
        self.env, self.num_envs = as_tensor_env(env, max_steps), num_envs
        self._given, self._max_steps, self._restarts = env, max_steps, restarts
        self.spec = self._read_spec()
        # What the simulator was made from.
        self._program: object = None
        self._attributes: dict[str, object] | None = None

    def count_objects(self) -> int:
        return 1

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        if isinstance(self.env, JaxEnv):
            if calls[0].verb == "set":
                raise ValueError(_COMPILED_AS_IT_IS)
        elif calls[0].verb != "get":
            self._attributes = None
        return run_here([self._given], calls)

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> TimeStep:
        self.follow_edits(retrace=True)
        self.simulator.seeds.state.assign([seed % 2**31, 0])
        running = Running(self.simulator.start(), self.simulator.seeds.state)
        self.running: Running = keras.tree.map_structure(_to_array, running)
        self.spec.check(self.running.episodes.observation)
        return TimeStep.first(self.running.episodes.observation)

    def follow_edits(self, retrace: bool = False) -> None:
        """Makes a new simulator if the environment now compiles to another program."""
        before, now, is_foreign = self._attributes, self._read_attributes(), isinstance(self.env, JaxEnv)
        assigned = before is None or before.keys() != now.keys() or any(now[k] is not before[k] for k in now)
        if is_foreign and assigned and before is not None:
            raise ValueError(_COMPILED_AS_IT_IS)
        if not (assigned or retrace):
            return
        self.spec.require_match(self._read_spec(), "the edited environment")
        limit = _checks.optional(_checks.count)("max_episode_steps", self._max_steps or self.env.max_episode_steps)
        simulator = Simulator(self.env, self.spec, self.num_envs, limit, self.use_masks)
        if assigned and not is_foreign:
            dry_run(simulator)
        program = (simulator.masked, None if is_foreign else simulator.trace())
        self._attributes = self._read_attributes()
        if program == self._program:
            return
        self._program, self.simulator = program, simulator
        self.masked, self.time_limited = self.simulator.masked, bool(limit)
        self._function = backend.NestFunction(self._step, self.simulator.variables, jit=backend.QUICKEST_TO_COMPILE)

    def trace(self) -> None:
        """Finds what cannot be compiled, without taking a step."""
        self.reset(0)
        actions = self.spec.actions
        action = self.spec.actions.to_env(np.zeros((self.num_envs, *actions.shape), actions.dtype))
        self._function.trace((self.running, narrowed(actions.stack(action))))

    def step(self, actions: np.ndarray) -> TimeStep:
        outcome: Outcome
        self.running, outcome = self._function((self.running, narrowed(self.spec.actions.stack(actions))))
        frame = self.running.episodes.observation
        self.spec.check(outcome.observation, ~outcome.ended)

        def info(row: int) -> dict[str, object]:
            return {key: values[row] for key, values in outcome.info.items()}

        rows = np.flatnonzero(outcome.ended).tolist()
        ends = [End(row, bool(outcome.terminated[row]), outcome.observation.at([row]), info(row)) for row in rows]
        if ends and self._restarts:
            self.spec.check(frame)
        return TimeStep(frame, as_rewards(outcome.reward, self.num_envs), ends, info)

    def _read_spec(self) -> Spec:
        names = ("observation_space", "action_space")
        if missing := [name for name in names if getattr(self.env, name, None) is None]:
            raise ValueError(f"{type(self.env).__name__} has no `{missing[0]}`. Give it that of one copy.")
        return Spec(*(as_gymnasium(name, getattr(self.env, name)) for name in names))

    def _read_attributes(self) -> dict[str, object]:
        return dict(getattr(self._given, "__dict__", {}))

    def _step(self, inputs: tuple[Running, Tensor]) -> tuple[Running, Outcome]:
        (episodes, seed), action = inputs
        simulator = self.simulator
        simulator.seeds.state.assign(seed)
        episodes, outcome = (simulator.step if self._restarts else simulator.advance)(episodes, action)
        return Running(episodes, ops.convert_to_tensor(simulator.seeds.state)), outcome


def _to_array(tensor: Nest) -> np.ndarray | None:
    return None if tensor is None else ops.convert_to_numpy(tensor)

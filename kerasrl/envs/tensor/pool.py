"""A `TensorEnv` as a pool: a compiled call for each step. Evaluation uses it, and so may `fit`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl import _checks, backend
from kerasrl._types import Nest, Tensor
from kerasrl.envs.access import Errand, run_here
from kerasrl.envs.frame import Frame
from kerasrl.envs.interface import Interface, as_rewards
from kerasrl.envs.pool import End, Pool, Step
from kerasrl.envs.spaces import as_gymnasium
from kerasrl.envs.tensor.constants import constants_of
from kerasrl.envs.tensor.jax_envs import JaxEnv, as_tensor_env
from kerasrl.envs.tensor.rehearsal import rehearse
from kerasrl.envs.tensor.simulator import Episodes, Outcome, Simulator, narrowed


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
        super().__init__()
        self.env, self.num_envs, self._max_steps, self._restarts = as_tensor_env(env), num_envs, max_steps, restarts
        names = ("observation_space", "action_space")
        if missing := [name for name in names if getattr(self.env, name, None) is None]:
            raise ValueError(f"{type(self.env).__name__} has no `{missing[0]}`. Give it that of one copy.")
        self.interface = Interface(*(as_gymnasium(name, getattr(self.env, name)) for name in names))
        self.constants: object = None
        self._given = env

    def count_objects(self) -> int:
        return 1

    def run_errands(self, errands: Sequence[Errand]) -> list[object]:
        if isinstance(self.env, JaxEnv) and errands[0].verb == "set":
            raise ValueError("An environment of another library is compiled as it is. Change it between two `fit`s.")
        return run_here([self._given], errands)

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> Frame:
        if self.follow_edits() and not isinstance(self.env, JaxEnv):
            rehearse(self.simulator)
        self.simulator.seeds.state.assign([seed % 2**31, 0])
        running = Running(self.simulator.start(), self.simulator.seeds.state)
        self.running: Running = keras.tree.map_structure(_to_array, running)
        self.interface.check(self.running.episodes.frame)
        return self.running.episodes.frame

    def follow_edits(self) -> bool:
        """Makes a new simulator if an attribute of the environment has changed, and says whether it did."""
        limit = _checks.optional(_checks.count)("max_episode_steps", self._max_steps or self.env.max_episode_steps)
        constants = (type(self.env), self.num_envs, limit, self.use_masks, constants_of(self.env))
        if constants == self.constants:
            return False
        self.constants, previous = constants, getattr(self, "simulator", None)
        self.simulator: Simulator = Simulator(self.env, self.interface, self.num_envs, limit, self.use_masks)
        if previous is not None:
            self.simulator.start()
        self.masked, self.time_limited = self.simulator.masked, bool(limit)
        self._function = backend.NestFunction(self._step, self.simulator.variables, jit=backend.QUICKEST_TO_COMPILE)
        return True

    def trace(self) -> None:
        """Finds what cannot be compiled, without taking a step."""
        self.reset(0)
        actions = self.interface.actions
        action = self.interface.actions.to_env(np.zeros((self.num_envs, *actions.shape), actions.dtype))
        self._function.trace((self.running, narrowed(actions.stack(action))))

    def step(self, actions: np.ndarray) -> Step:
        outcome: Outcome
        self.running, outcome = self._function((self.running, narrowed(self.interface.actions.stack(actions))))
        frame = self.running.episodes.frame
        self.interface.check(outcome.frame, ~outcome.ended)

        def info(row: int) -> dict[str, object]:
            return {key: values[row] for key, values in outcome.info.items()}

        rows = np.flatnonzero(outcome.ended).tolist()
        ends = [End(row, bool(outcome.terminated[row]), outcome.frame.at([row]), info(row)) for row in rows]
        if ends and self._restarts:
            self.interface.check(frame)
        return Step(frame, as_rewards(outcome.reward, self.num_envs), ends, info)

    def _step(self, inputs: tuple[Running, Tensor]) -> tuple[Running, Outcome]:
        (episodes, seed), action = inputs
        simulator = self.simulator
        simulator.seeds.state.assign(seed)
        episodes, outcome = (simulator.step if self._restarts else simulator.advance)(episodes, action)
        return Running(episodes, ops.convert_to_tensor(simulator.seeds.state)), outcome


def _to_array(tensor: Nest) -> np.ndarray | None:
    return None if tensor is None else ops.convert_to_numpy(tensor)

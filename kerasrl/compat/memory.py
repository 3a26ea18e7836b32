"""keras-rl's `rl.memory`: a window of observations in front of a replay's store."""

from collections import deque
from typing import NoReturn

import numpy as np
from gymnasium import spaces

from kerasrl import _checks
from kerasrl._types import Batch, Nest
from kerasrl.compat._lacking import lacking
from kerasrl.experience.batches import Horizon, gather
from kerasrl.experience.storage import HostStorage
from kerasrl.experience.trajectory import Trajectory
from kerasrl.spaces.spec import Spec

__all__ = ["SequentialMemory"]


class SequentialMemory:
    """Holds an agent's latest steps. A *state* is the last `window_length` observations, oldest first.

    Args:
        limit: Steps to hold.
        window_length: The length of a state's first axis, which it has even if that is 1. Before an
            episode has that many observations, the missing ones are zeros.
        ignore_episode_boundaries: Takes the missing ones from the episode before.
    """

    def __init__(self, limit: int, *, window_length: int, ignore_episode_boundaries: bool = False) -> None:
        self.limit = _checks.count("limit", limit)
        self.window_length = _checks.count("window_length", window_length)
        self.ignore_episode_boundaries = _checks.flag("ignore_episode_boundaries", ignore_episode_boundaries)
        self._earlier: deque[np.ndarray] = deque(maxlen=self.window_length - 1)
        self._steps: HostStorage | None = None

    @property
    def nb_entries(self) -> int:
        return 0 if self._steps is None else len(self._steps)

    def get_recent_state(self, current_observation: Nest) -> np.ndarray:
        """The state that ends in this observation. The memory stays as it is."""
        seen = [*self._earlier, _as_array(current_observation)]
        return np.array([np.zeros_like(seen[-1])] * (self.window_length - len(seen)) + seen)

    def append(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("kerasrl.compat has no `SequentialMemory.append`. Only `fit` fills the memory.")

    def sample(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("kerasrl.compat has no `SequentialMemory.sample`. Use kerasrl.ReplayBuffer.")

    def see(self, observation: Nest) -> None:
        """Moves the window on. This and the methods below are the agent's to call."""
        self._earlier.append(_as_array(observation))

    def end_episode(self) -> None:
        if self._steps is not None:
            self._steps.cut()
        if not self.ignore_episode_boundaries:
            self._earlier.clear()

    def store_step(
        self,
        state: np.ndarray,
        action: Nest,
        reward: float,
        next_state: np.ndarray,
        terminated: bool,
        actions: spaces.Space,
    ) -> None:
        """Adds one step of the open episode. `actions` is the space that `action` is from."""
        steps = self._bind(state, actions) if self._steps is None else self._steps
        spec = steps.spec
        frame, next_frame = spec.convert(state), spec.convert(next_state)
        spec.check(frame)
        spec.check(next_frame)
        self._dtype: np.dtype = np.promote_types(self._dtype, next_state.dtype)
        action, ended = spec.actions.encode([action], 1), np.array([terminated])
        steps.add(Trajectory(frame, action, np.array([reward]), next_frame, ended, ended, None, np.ones(1, int), {}))

    def draw(self, batch_size: int) -> Batch:
        """As `ReplayBuffer.sample`, with `discount` 1 or 0, and states in the dtype that they came in."""
        if not self._steps:
            raise ValueError("The memory is empty.")
        # Each agent applies its own gamma, so a memory can pass between agents, or through pickle.
        batch = gather(self._steps, self._rng.integers(len(self._steps), size=batch_size), Horizon(1.0, 1))
        for key in ("observation", "next_observation"):
            batch[key] = batch[key].astype(self._dtype, copy=False)
        return batch

    def _bind(self, state: np.ndarray, actions: spaces.Space) -> HostStorage:
        # Not the first state's own dtype: many environments start from whole numbers and go on in fractions.
        pixels = state.dtype == np.uint8
        box = spaces.Box(0, 255, state.shape, np.uint8) if pixels else spaces.Box(-np.inf, np.inf, state.shape)
        self._steps = HostStorage(self.limit, Spec(box, actions))
        self._rng, self._dtype = np.random.default_rng(np.random.randint(2**31 - 1)), state.dtype
        return self._steps


def _as_array(observation: Nest) -> np.ndarray:
    """A copy, since an environment may reuse its array."""
    try:
        array = np.array(observation)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"Expected an observation to be one array of numbers. Received: {observation!r:.100}. Join its parts "
            "in `Processor.process_observation`, or use kerasrl.DQN or kerasrl.DDPG, which take Dict and Tuple spaces."
        )
    return array


__getattr__ = lacking(
    __name__,
    EpisodeParameterMemory="It serves CEMAgent, in place of which there is kerasrl.PPO.",
    **dict.fromkeys(
        ("Memory", "Experience", "RingBuffer"),
        "For a replay of your own, subclass kerasrl.DQN or kerasrl.DDPG and override `sample_batch`.",
    ),
)

"""A pool whose environments live in actors."""

from collections.abc import Iterable, Sequence

import numpy as np

from kerasrl.envs.access import Errand
from kerasrl.envs.crew import Crew
from kerasrl.envs.frame import Frame, concatenate
from kerasrl.envs.interface import Interface
from kerasrl.envs.observations import BadValue
from kerasrl.envs.pool import ALL, End, Ids, Pool, Step
from kerasrl.envs.server import Opened, Reply
from kerasrl.envs.spaces import from_config


class ActorPool(Pool):
    """Steps the environments of a crew that has started, in lockstep."""

    def __init__(self, crew: Crew, opened: Opened) -> None:
        self.crew, self.num_envs, self.time_limited = crew, crew.num_envs, opened.time_limited
        try:
            self.interface = Interface(from_config(opened.observation_space), from_config(opened.action_space))
            self.shared = [actor.share(self.interface, len(span)) for actor, span in zip(crew.actors, crew.spans)]
        except BaseException:
            crew.stop()
            raise

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> Frame:
        self.crew.drop_requests()
        for index, span in enumerate(self.crew.spans):
            self.crew.request(index, "reset", seed + int(span[0]), self.use_masks, None, self.seed_stride)
        replies = self._replies()
        self.masked = replies[0].masked
        return self.merge(replies, ALL).frame

    def send(self, ids: Ids, actions: np.ndarray) -> None:
        """`ids` are all environments, or those of a step."""
        ids, start = np.arange(self.num_envs)[ids].tolist(), 0
        firsts = {int(span[0]): index for index, span in enumerate(self.crew.spans)}
        while start < len(ids):
            index = firsts[ids[start]]
            stop = start + len(self.crew.spans[index])
            self.crew.request(index, "step", actions[start:stop], self.info_keys, self.step_keys)
            start = stop

    def recv(self) -> Step:
        return self.merge(self._replies(), ALL)

    def run_errands(self, errands: Sequence[Errand]) -> list[object]:
        return self.crew.run_errands(errands)

    def close(self) -> None:
        self.crew.stop()

    def replace(self, index: int) -> None:
        self.crew.replace(index)
        self.shared[index] = None

    def merge(self, replies: dict[int, Reply], ids: Ids) -> Step:
        """The replies of some actors as one step. A reply to a reset has no rewards, and its rows are not valid."""
        width = len(self.interface.leaves) + self.masked
        frames, rewards = [], []
        valid: list[bool] = []
        ends: list[End] = []
        infos: list[dict[str, object]] = []
        for index, reply in replies.items():
            rows = len(self.crew.spans[index])
            if reply.masked != self.masked:
                raise BadValue(
                    "action masks unlike the others'", "Give masks in all or none.", self.crew.spans[index][0]
                )
            frames.append(reply.frame or self.interface.from_arrays((self.shared[index] or [])[:width]))
            rewards.append(np.zeros(rows) if reply.reward is None else reply.reward)
            for end in reply.ends:
                end.row += len(valid)
                ends.append(end)
            valid += [reply.reward is not None] * rows
            infos += reply.infos or [{}] * rows
        frame = concatenate(frames)
        return Step(
            frame, np.concatenate(rewards), ends, infos.__getitem__, None if all(valid) else np.array(valid), ids
        )

    def _replies(self) -> dict[int, Reply]:
        return {index: self.crew.result(index) for index in range(len(self.crew.actors))}

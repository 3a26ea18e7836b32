"""A pool whose environments live in actors."""

from collections.abc import Iterable, Sequence

import numpy as np

from kerasrl.envs.access import EnvCall
from kerasrl.envs.host import Opened, Reply
from kerasrl.envs.pool import ALL, End, Ids, Pool, TimeStep
from kerasrl.envs.worker_group import WorkerGroup
from kerasrl.spaces.config import from_config
from kerasrl.spaces.observations import BadValue, Observation, concatenate
from kerasrl.spaces.spec import Spec


class WorkerPool(Pool):
    """Steps the environments of a group that has started, in lockstep."""

    def __init__(self, group: WorkerGroup, opened: Opened) -> None:
        self.group, self.num_envs, self.time_limited = group, group.num_envs, opened.time_limited
        try:
            self.interface = Spec(from_config(opened.observation_space), from_config(opened.action_space))
            self.shared = [actor.share(self.interface, len(span)) for actor, span in zip(group.actors, group.spans)]
        except BaseException:
            group.stop()
            raise

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> Observation:
        self.group.drop_requests()
        for index, span in enumerate(self.group.spans):
            self.group.request(index, "reset", seed + int(span[0]), self.use_masks, None, self.seed_stride)
        replies = self._replies()
        self.masked = replies[0].masked
        return self.merge(replies, ALL).frame

    def send(self, ids: Ids, actions: np.ndarray) -> None:
        """`ids` are all environments, or those of a step."""
        ids, start = np.arange(self.num_envs)[ids].tolist(), 0
        firsts = {int(span[0]): index for index, span in enumerate(self.group.spans)}
        while start < len(ids):
            index = firsts[ids[start]]
            stop = start + len(self.group.spans[index])
            self.group.request(index, "step", actions[start:stop], self.info_keys, self.step_keys)
            start = stop

    def recv(self) -> TimeStep:
        return self.merge(self._replies(), ALL)

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        return self.group.run_calls(calls)

    def close(self) -> None:
        self.group.stop()

    def replace(self, index: int) -> None:
        self.group.replace(index)
        self.shared[index] = None

    def merge(self, replies: dict[int, Reply], ids: Ids) -> TimeStep:
        """The replies of some actors as one step. A reply to a reset has no rewards, and its rows are not valid."""
        width = len(self.interface.leaves) + self.masked
        frames, rewards = [], []
        valid: list[bool] = []
        ends: list[End] = []
        infos: list[dict[str, object]] = []
        for index, reply in replies.items():
            rows = len(self.group.spans[index])
            if reply.masked != self.masked:
                raise BadValue(
                    "action masks unlike the others'", "Give masks in all or none.", self.group.spans[index][0]
                )
            frames.append(reply.frame or self.interface.from_arrays((self.shared[index] or [])[:width]))
            rewards.append(np.zeros(rows) if reply.reward is None else reply.reward)
            for end in reply.ends:
                end.row += len(valid)
                ends.append(end)
            valid += [reply.reward is not None] * rows
            infos += reply.infos or [{}] * rows
        frame = concatenate(frames)
        return TimeStep(
            frame, np.concatenate(rewards), ends, infos.__getitem__, None if all(valid) else np.array(valid), ids
        )

    def _replies(self) -> dict[int, Reply]:
        return {index: self.group.result(index) for index in range(len(self.group.actors))}

"""A pool whose environments or games live in workers."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kerasrl.envs.access import EnvCall
from kerasrl.envs.host import Reply
from kerasrl.envs.pool import ALL, Ids, Pool, TimeStep
from kerasrl.envs.worker_group import WorkerGroup
from kerasrl.spaces.config import from_config
from kerasrl.spaces.observations import BadValue, concatenate
from kerasrl.spaces.spec import Spec

# The attributes that each worker's own pool takes over.
_SETTINGS = ("use_masks", "refuses_unread_masks", "use_central", "seed_stride")


class WorkerPool(Pool):
    """Starts a group, and steps its workers together.

    Attributes:
        in_lockstep: Set it to False before `reset`, if a supervisor will drive them at their own pace.
    """

    in_lockstep = True

    def __init__(self, group: WorkerGroup) -> None:
        self.group, self.num_envs, opened = group, group.num_envs, group.start()
        self.time_limited, self.roster = opened.time_limited, opened.roster
        self._players = 1 if self.roster is None else len(self.roster.names)
        # The worker of each stream.
        self._owners = np.repeat(np.arange(len(group.spans)), [len(span) * self._players for span in group.spans])
        try:
            self.spec = Spec(from_config(opened.observation_space), from_config(opened.action_space))
            pairs = zip(group.workers, group.spans)
            self._shared = [None if self.roster else worker.share(self.spec, len(span)) for worker, span in pairs]
        except BaseException:
            group.stop()
            raise

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> TimeStep:
        self.group.drop_requests()
        for index, span in enumerate(self.group.spans):
            self.group.request(index, "reset", seed + int(span[0]), self._settings())
        replies = self._replies()
        self.masked = replies[0].masked
        return self.merge(replies)

    def send(self, ids: Ids, actions: np.ndarray) -> None:
        owners, start = self._owners[ids].tolist(), 0
        for index in dict.fromkeys(owners):
            stop = start + owners.count(index)
            self.group.request(index, "step", actions[start:stop], self.info_keys, self.step_keys)
            start = stop

    def recv(self) -> TimeStep:
        return self.merge(self._replies())

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        return self.group.run_calls(calls)

    def close(self) -> None:
        self.group.stop()

    def replace(self, index: int, seed: int | None = None) -> None:
        """Asks the new worker for what it made, or with a seed, for the first step of new episodes."""
        self.group.replace(index)
        self._shared[index], recipe = None, self.group.recipes[index]
        if seed is None:
            self.group.request(index, "open", recipe)
        else:
            self.group.request(index, "reset", seed, self._settings(), recipe)

    def merge(self, replies: dict[int, Reply]) -> TimeStep:
        """The replies of some workers as one step."""
        infos, valid, observations, ids, starts = list[Any](), list[bool](), list[Any](), [], []
        for index, (step, masked) in replies.items():
            span, rows = self.group.spans[index], len(step.reward)
            if masked != self.masked:
                raise BadValue("action masks unlike the others'", "Give masks in all or none.", span[0])
            if step.observation is None:
                step.observation = self.spec.from_arrays((self._shared[index] or [])[: len(self.spec.leaves) + masked])
            observations += step.observation if self.roster else [step.observation]
            for end in step.ends:
                end.row += len(infos)
            infos += map(step.info, range(rows))
            ids.append(span[0] * self._players + step.ids if self.roster else span)
            valid += [True] * rows if step.valid is None else step.valid.tolist()
            starts += [int(span[game]) for game in step.starts]
        steps = [reply.step for reply in replies.values()]
        return TimeStep(
            observation=observations if self.roster else concatenate(observations),
            reward=np.concatenate([step.reward for step in steps]),
            ends=[end for step in steps for end in step.ends],
            info=infos.__getitem__,
            valid=None if all(valid) else np.array(valid),
            ids=ALL if self.in_lockstep and not self.roster else np.concatenate(ids),
            starts=starts,
            central=[view for step in steps for view in step.central],
        )

    def _settings(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in _SETTINGS}

    def _replies(self) -> dict[int, Reply]:
        return {index: self.group.result(index) for index in range(len(self.group.workers))}

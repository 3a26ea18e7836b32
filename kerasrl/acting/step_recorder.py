"""Writes down the single steps that `observe` gets from a loop of the user's own."""

import itertools
from collections.abc import Hashable

import numpy as np

from kerasrl.acting.policy import Mode, Policy
from kerasrl.acting.predictor import Predictor
from kerasrl.experience.trajectory import Trajectory
from kerasrl.learning.logged import Columns, checked
from kerasrl.learning.masking import Masking
from kerasrl.spaces import observations

_REMEMBERED_STREAMS = 256


class StepRecorder:
    """Follows each stream while its episode is open.

    Args:
        predictor: For an on-policy agent, which must learn from actions as `act` drew them.
    """

    def __init__(self, policy: Policy, masking: Masking, predictor: Predictor | None) -> None:
        self._policy, self._masking, self._predictor = policy, masking, predictor
        self._numbers: dict[Hashable, int] = {}
        self._new_numbers = itertools.count(-1, -1)
        # By the hashes of the latest keys whose episodes ended. A key that returns keeps its place in a rollout.
        self._former_numbers: dict[int, int] = {}
        self._latest: dict[int, Trajectory] = {}

    def record(self, columns: Columns, stream: Hashable) -> Trajectory:
        spec = self._policy.spec
        # A copy, since an environment may reuse its arrays.
        step = checked(spec, self._masking, columns, None).map(np.array)
        if stream not in self._numbers:
            self._numbers[stream] = self._former_numbers.pop(hash(stream), 0) or next(self._new_numbers)
        step.stream[0] = number = self._numbers[stream]
        if self._predictor is not None and not spec.actions.discrete:
            step = step._replace(action=self._predictor.unclipped(step.observation, step.action))
        if spec.state_size:
            step = self._latest[number] = self._with_states(step, self._latest.get(number))
        if step.ended[0]:
            self._former_numbers[hash(stream)] = self._numbers.pop(stream)
            if len(self._former_numbers) > _REMEMBERED_STREAMS:
                del self._former_numbers[next(iter(self._former_numbers))]
            self._latest.pop(number, None)
        return step

    def _with_states(self, step: Trajectory, last: Trajectory | None) -> Trajectory:
        policy = self._policy
        goes_on = last is not None and observations.equal(last.next_observation, step.observation).all()
        state = last.next_state if last and goes_on else policy.first_state()
        following = policy.bind(Mode.BEST, step.observation.masked)(step.observation, state, None).state
        return step._replace(state=state, next_state=policy.states.after(following, step.action, np, step.reward))

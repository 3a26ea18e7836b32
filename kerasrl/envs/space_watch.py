"""Notices an environment that changes its spaces in `reset`, after the agent was built for the earlier ones."""

from gymnasium import Space

from kerasrl.spaces.config import Config, from_config, to_config
from kerasrl.spaces.observations import BadValue, ObservationLayout
from kerasrl.spaces.spec import Spec


class SpaceWatch:
    """Holds an environment to the spaces that it had when it was opened. Those of `spec` are always right."""

    def __init__(self, observation_space: object, action_space: object, spec: Spec | None = None) -> None:
        self._observation_space, self._action_space = observation_space, action_space
        self._observations, self._actions = [_config(observation_space)], [_config(action_space)]
        if spec is not None:
            self._observations.append(_config(spec.observations.space))
            self._actions.append(_config(spec.actions.space))

    def check(self, observation_space: object, action_space: object, row: int, in_place: bool = True) -> None:
        """Without `in_place`, a space that is the same object as before is taken to be unchanged, which is quick."""
        if in_place or action_space is not self._action_space:
            if (config := _config(action_space)) not in self._actions:
                _require_match("action", self._actions, config, action_space, row)
            self._action_space = action_space
        if in_place or observation_space is not self._observation_space:
            if (config := _config(observation_space)) not in self._observations:
                _require_match("observation", self._observations, config, observation_space, row)
            self._observation_space = observation_space


def spaces_of(env: object, prefix: str = "") -> tuple[object, object]:
    return getattr(env, prefix + "observation_space", None), getattr(env, prefix + "action_space", None)


def _config(space: object) -> Config | None:
    try:
        return to_config(space)
    except TypeError:
        return None


def _require_match(kind: str, known: list[Config | None], config: Config | None, new: object, row: int) -> None:
    olds = [from_config(old) for old in known if old]
    if not olds or (config and any(_matches(kind, old, from_config(config)) for old in olds)):
        return
    fix = (
        f"The agent was built when it was {olds[0]}, before `reset` changed it. Set the spaces in `__init__`, or "
        "call `reset()` once where you make the environment, and then make a new agent. If they differ between "
        "episodes, declare the largest, pad the observations and mask the actions."
    )
    raise BadValue(f"the new {kind} space {new}", fix, row)


def _matches(kind: str, old: Space, new: Space) -> bool:
    return old == new if kind == "action" else ObservationLayout(old).matches(ObservationLayout(new))

"""What each parameter of a subclassed model's `call` takes."""

import inspect
import re

import keras
from gymnasium import spaces

from kerasrl._types import Tensor

ACTION_NAME = r"(^|[^a-z])(action|acts?($|[^a-z]))"
# A parameter with a default takes the action only under one of these names.
_ACTIONS = ("action", "actions")
_OBSERVATION_NAME = r"obs|state|feature|^(s|o|x|ob|inputs?)(_t)?$"


class Signature:
    """Serves `call(inputs)`, `call(state, action)` in either order, and a parameter for each part of a space."""

    def __init__(self, role: str, model: keras.Model, space: spaces.Space, takes_action: bool) -> None:
        self.doubts: list[str] = []
        self._names = names = [
            name
            for rank, (name, parameter) in enumerate(inspect.signature(model.call).parameters.items())
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and name not in ("training", "mask")
            and (rank == 0 or parameter.default is parameter.empty or (takes_action and name in _ACTIONS))
        ]
        self._action: str | None = None
        if takes_action and len(names) > 1:
            candidates = [name for name in names if re.search(ACTION_NAME, name.lower())]
            candidates = candidates or [name for name in names if not re.search(_OBSERVATION_NAME, name.lower())]
            self._action = (candidates or names)[-1]
            if len(candidates) != 1:
                self.doubts.append(
                    f"Assumed that `{self._action}` is the action in `call({', '.join(names)})` of `{role}`. "
                    "Name that parameter `action`."
                )
        parts = [name for name in names if name != self._action]
        # The key of the observation that each parameter takes, if it does not take the whole.
        self._keys: dict[str, str | int] = {}
        if len(parts) < 2:
            return
        if isinstance(space, spaces.Dict) and set(parts) <= set(space.spaces):
            self._keys = {name: name for name in parts}
        elif isinstance(space, spaces.Tuple) and len(parts) == len(space.spaces):
            self._keys = {name: index for index, name in enumerate(parts)}
        else:
            wanted = "observation, action" if takes_action else "observation"
            raise ValueError(
                f"Expected `{role}` to have `call({wanted})`. Received: `call({', '.join(names)})`. Give the other "
                "parameters defaults, or name each after a key of a Dict observation."
            )

    def arguments(self, observation: Tensor, action: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        """The first argument, and the others by keyword."""
        if len(self._names) < 2:
            return observation if action is None else [observation, action], {}
        values = {name: observation[self._keys[name]] if name in self._keys else observation for name in self._names}
        if self._action:
            values[self._action] = action
        return values.pop(self._names[0]), values

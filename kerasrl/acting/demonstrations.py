"""Reads the argument of `imitate`."""

import numpy as np

from kerasrl.acting.streams import LOGGED_KEYS, Columns, read_flags, read_frame, require_legal, tables
from kerasrl.experience.demonstrations import Demonstrations
from kerasrl.experience.segment import StepSpec
from kerasrl.learning.masking import Masking
from kerasrl.spaces.observations import BadValue, concatenate

_REQUIRED = ("observation", "action")


def read_demonstrations(spec: StepSpec, masking: Masking, data: object) -> Demonstrations:
    """From a dict of arrays, or a Minari dataset. They are checked as an environment's steps are."""
    parts = []
    for place, columns in tables(data, spec):
        if set(_REQUIRED) - columns.keys() or columns.keys() - {*LOGGED_KEYS, *spec.extras.leaves}:
            raise ValueError(
                f"Expected demonstrations with the keys {_REQUIRED}, and any others that `replay.extend` takes. "
                f"Received: {list(columns)}."
            )
        if spec.state_size and not {"terminated", "truncated"} & columns.keys():
            raise ValueError("A recurrent agent must know where episodes end. Add `terminated` or `truncated`.")
        try:
            first = spec.interface.observations.flatten(columns["observation"])[0]
            if rows := len(first) if np.ndim(first) else 0:
                parts.append(_read(spec, masking, columns, rows))
        except BadValue as error:
            raise ValueError(f"Row {error.row}{place} of the demonstrations has {error.what}. {error.fix}") from error
    if not parts:
        raise ValueError("The demonstrations hold no step. Expected arrays with a row for each.")
    frames, actions, starts = zip(*parts)
    return Demonstrations(concatenate(frames), np.concatenate(actions), np.concatenate(starts))


def split(demonstrations: Demonstrations, share: float, whole_episodes: bool) -> tuple[Demonstrations, Demonstrations]:
    """The rows to train on, and the last `share` of all."""
    rows = len(demonstrations.action)
    edges = np.flatnonzero(demonstrations.starts)[1:] if whole_episodes else np.arange(1, rows)
    if not len(edges):
        raise ValueError(f"`validation_split` needs at least two {'episodes' if whole_episodes else 'steps'}.")
    edge = edges[np.abs(edges - rows * (1 - share)).argmin()]
    return demonstrations.at(slice(edge)), demonstrations.at(slice(edge, None))


def _read(spec: StepSpec, masking: Masking, columns: Columns, rows: int) -> Demonstrations:
    frame = read_frame(spec.interface, masking, columns["observation"], columns.get("action_mask"), rows)
    spec.interface.check(frame)
    action = spec.interface.actions.encode(columns["action"], rows)
    require_legal(spec.interface, frame, action)
    terminated, truncated = (read_flags(name, columns.get(name), rows) for name in ("terminated", "truncated"))
    return Demonstrations(frame, action, np.append(True, (terminated | truncated)[:-1]))

"""The names of an export's inputs, whose Dict keys may be any text."""

import itertools
import re
from collections.abc import Sequence

_ACCEPTED = re.compile(r"[A-Za-z0-9_./>-]+")


def input_names(names: Sequence[str]) -> list[str]:
    """Names that every format accepts and tells apart. Those that already are so stay as they are."""
    chosen: dict[int, str] = {}
    taken: set[str] = set()
    # The plainest names choose first, so that an odd key never takes a plain one's name.
    for index, name in sorted(enumerate(names), key=lambda item: item[1] != _cleaned(item[1])):
        if _ACCEPTED.fullmatch(name) and _identity(name) not in taken:
            chosen[index] = name
            taken.add(_identity(name))
    for index, name in enumerate(map(_cleaned, names)):
        if index not in chosen:
            candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
            chosen[index] = next(candidate for candidate in candidates if _identity(candidate) not in taken)
            taken.add(_identity(chosen[index]))
    return [chosen[index] for index in range(len(names))]


def _cleaned(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


def _identity(name: str) -> str:
    """What TensorFlow tells a function's arguments apart by."""
    return _cleaned(name).lower()

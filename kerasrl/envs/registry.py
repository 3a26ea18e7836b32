"""Carries Gymnasium's registry to an actor, which has not run the imports that filled it."""

import contextlib
import dataclasses
import pickle
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property

import cloudpickle
import gymnasium


class _EntryPoint:
    """A class or function that is unpickled only if it is used, since that may import anything, even Keras."""

    def __init__(self, create: Callable[..., object]) -> None:
        self._pickled = cloudpickle.dumps(create)

    @cached_property
    def _create(self) -> Callable[..., object]:
        return pickle.loads(self._pickled)

    @property
    def metadata(self) -> object:
        """`gymnasium.make` reads the render modes here."""
        return self._create.metadata  # type: ignore[attr-defined]

    def __call__(self, **keywords: object) -> object:
        return self._create(**keywords)


def pack_registry() -> list[bytes]:
    entries = []
    for spec in list(gymnasium.registry.values()):
        # An entry that cannot travel must not stop a run that does not use it.
        with contextlib.suppress(Exception):
            points = {name: getattr(spec, name) for name in ("entry_point", "vector_entry_point")}
            points |= {name: _EntryPoint(point) for name, point in points.items() if callable(point)}
            entries.append(cloudpickle.dumps(dataclasses.replace(spec, **points)))
    return entries


def unpack_registry(entries: Sequence[bytes]) -> None:
    for entry in entries:
        with contextlib.suppress(Exception):
            spec = pickle.loads(entry)
            gymnasium.registry[spec.id] = spec
    # A package registers its ids again when an entry point imports it.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")

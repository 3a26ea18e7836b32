"""Errors for the parts of keras-rl that have no counterpart here."""

from collections.abc import Callable
from typing import NoReturn


def lacking(module: str, **advice: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`, which tells whoever imports one of these names what to use."""

    def refuse(name: str) -> NoReturn:
        if name in advice:
            # `from ... import` would replace an AttributeError's message with its own.
            raise ImportError(f"kerasrl.compat has no `{name}`. {advice[name]}", name=module)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse


def refuse_overrides(cls: type, base: type, *methods: str) -> None:
    """Refuses a subclass whose own version of one of these methods would never be called."""
    for method in methods:
        if getattr(cls, method) is not getattr(base, method):
            raise TypeError(
                f"{cls.__name__} overrides `{method}`, which kerasrl.compat never calls. To change what is "
                "replayed or how it is learned, subclass kerasrl.DQN or kerasrl.DDPG, and override "
                "`sample_batch` or `train_step`."
            )

"""`agent.envs`: reading, setting and calling the environments of a running `fit`, wherever they live."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from kerasrl._checks import nearest
from kerasrl.envs.environment import layers


class EnvCall(NamedTuple):
    """What to do with one environment's attribute. To set it, the value is the only argument."""

    verb: Literal["get", "set", "call"]
    name: str
    arguments: tuple[object, ...] = ()
    keywords: Mapping[str, object] = {}

    def run(self, env: object) -> object:
        # A wrapper may pass reads on to what it wraps, and would still keep a write to itself.
        owners = [x for x in layers(env) if self.name in getattr(x, "__dict__", ()) or hasattr(type(x), self.name)]
        if not owners and (self.verb == "set" or not hasattr(env, self.name)):
            hint = nearest(self.name, [name for layer in layers(env) for name in dir(layer)])
            inner = type(getattr(env, "unwrapped", env)).__name__
            raise AttributeError(f"{inner} and its wrappers have no attribute `{self.name}`.{hint}")
        owner = owners[0] if owners else env
        if self.verb == "set":
            setattr(owner, self.name, self.arguments[0])
            return None
        value = getattr(owner, self.name)
        has_arguments = bool(self.arguments or self.keywords)
        return (
            value(*self.arguments, **self.keywords)
            if self.verb == "call" and (callable(value) or has_arguments)
            else value
        )


class Reachable(Protocol):
    """A pool of environments or of games, or whoever drives one."""

    def count_objects(self) -> int:
        """One for each environment, or one in all where a single object steps every copy."""

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        """One for each object."""


def run_here(envs: Sequence[object], calls: Sequence[EnvCall]) -> list[object]:
    return [call.run(env) for env, call in zip(envs, calls, strict=True)]


class Environments:
    """The training environments, as `agent.envs` shows them to a callback during `fit`, with or without workers.

    Each method looks through wrappers. A `TensorEnv`, or a vector environment that does not show its members,
    counts as one environment.

    Example:

    ```python
    harder = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: agent.envs.set_attr("level", epoch))
    ```
    """

    __slots__ = ("_followers", "_target")

    def __init__(self) -> None:
        self._target: Reachable | None = None
        self._followers: list[Callable[[EnvCall], None]] = []

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each environment's attribute."""
        return self._ask_all(EnvCall("get", name))

    def set_attr(self, name: str, values: object) -> None:
        """Sets an attribute that exists. A list or a tuple has a value for each environment, as in Gymnasium."""
        count = self._running().count_objects()
        each = values if isinstance(values, list | tuple) else [values] * count
        if len(each) != count:
            raise ValueError(
                f"Expected a value for each of {count} environments. Received: {len(each)}. To give all of them this "
                f"list, pass `[values] * {count}`."
            )
        self._run([EnvCall("set", name, (value,)) for value in each])

    def call(self, name: str, /, *arguments: object, **keywords: object) -> tuple[Any, ...]:
        """Calls a method of each environment, other than `reset`, `step` and `close`, and returns the results."""
        if name in ("reset", "step", "close"):
            raise ValueError(f"`fit` calls `{name}` itself, and would not know of your call. End the episode instead.")
        return self._ask_all(EnvCall("call", name, arguments, keywords))

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__slots__:
            raise AttributeError(f'This would not reach the environments. Call `envs.set_attr("{name}", value)`.')
        super().__setattr__(name, value)

    def _ask_all(self, call: EnvCall) -> tuple[Any, ...]:
        return tuple(self._run([call] * self._running().count_objects()))

    def _run(self, calls: Sequence[EnvCall]) -> list[object]:
        results = self._running().run_calls(calls)
        for follow in self._followers if calls[0].verb != "get" else ():
            follow(calls[0])
        return results

    def _running(self) -> Reachable:
        if self._target is None:
            raise RuntimeError("`envs` reaches environments only while `fit(env)` runs. Use it in a callback.")
        return self._target


class Access:
    """Owns the `Environments` of an agent or a team, which a callback may keep from one `fit` to the next."""

    def __init__(self) -> None:
        self.envs = Environments()

    def follow(self, follower: Callable[[EnvCall], None]) -> None:
        """Until this `fit` ends, tells `follower` what each `set_attr` and `call` did to the first environment."""
        self.envs._followers.append(follower)  # noqa: SLF001

    @contextlib.contextmanager
    def opened(self, target: Reachable | None) -> Iterator[None]:
        self.envs._target = target  # noqa: SLF001
        try:
            yield
        finally:
            self.envs._target, self.envs._followers = None, []  # noqa: SLF001

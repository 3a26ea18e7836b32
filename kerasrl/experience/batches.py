"""From slots of a storage to a batch: n-step returns, and windows of one episode. For arrays and tensors alike."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, Protocol

from kerasrl._types import Batch, Tensor
from kerasrl.spaces.observations import Observation
from kerasrl.spaces.spec import Spec


class Storage(Protocol):
    """A ring of steps, on the host or on a device. Its methods take a vector of slots."""

    spec: Spec

    @property
    def xp(self) -> ModuleType:
        """NumPy or `keras.ops`."""

    def observation(self, slots: Tensor) -> Observation: ...

    def next_observation(self, slots: Tensor) -> Observation: ...

    def outcome(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The rewards, and whether the steps terminated."""

    def action(self, slots: Tensor) -> Tensor: ...

    def extras(self, slots: Tensor) -> dict[str, Tensor]: ...

    def state(self, slots: Tensor) -> Tensor | None: ...

    def following(self, slots: Tensor) -> Tensor:
        """The next step of each one's episode, or the same slot if the storage has none."""

    def preceding(self, slots: Tensor) -> Tensor: ...

    def walk(self, move: Callable[[Tensor], Tensor], slots: Tensor, count: int) -> Tensor:
        """A row for each slot: itself, and where each of `count` moves leads."""

    def cast(self, values: Tensor, dtype: str) -> Tensor: ...


class Horizon(NamedTuple):
    gamma: float
    n_step: int


class Window(NamedTuple):
    """Consecutive steps of one episode (Kapturowski et al., 2019, "Recurrent experience replay").

    Attributes:
        burn_in: If it is not None, a sample has a `History` that starts so many steps before the window.
    """

    length: int
    burn_in: int | None = None


class History(NamedTuple):
    """All observations that a recurrent network must run through, and where among them each step's two are."""

    leaves: tuple[Tensor, ...]
    position: Tensor
    next_position: Tensor


class Sample(NamedTuple):
    """What is drawn, still raw. Every array has a row for each step, or for each window.

    Attributes:
        steps: With the keys of `train_step`'s `data`. Beside a history it has no observations.
        state: The recurrent state at each step, or at the start of a history.
    """

    steps: Batch
    slots: Tensor | None
    state: Tensor | None = None
    history: History | None = None


def gather(storage: Storage, slots: Tensor, horizon: Horizon) -> Batch:
    """Each step with its n-step return. The observations in between are not read."""
    xp, last = storage.xp, slots
    reward, terminated = storage.outcome(slots)
    discount = xp.ones_like(reward) * horizon.gamma
    for _ in range(horizon.n_step - 1):
        following = xp.where(terminated, last, storage.following(last))
        goes_on, last = xp.not_equal(following, last), following
        later_reward, terminated = storage.outcome(last)
        reward = xp.where(goes_on, reward + discount * later_reward, reward)
        discount = xp.where(goes_on, discount * horizon.gamma, discount)
    batch = {**storage.extras(slots), "action": storage.action(slots), "reward": reward}
    batch |= {"discount": xp.where(terminated, xp.zeros_like(discount), discount), "weight": xp.ones_like(reward)}
    for prefix, observation in (("", storage.observation(slots)), ("next_", storage.next_observation(last))):
        batch[prefix + "observation"] = storage.spec.observations.nest(observation.leaves)
        if observation.mask is not None:
            batch[prefix + "action_mask"] = observation.mask
    return batch


def sample(
    storage: Storage,
    slots: Tensor,
    weight: Tensor | None,
    horizon: Horizon,
    window: Window | None = None,
    offsets: Tensor = None,
) -> Sample:
    """The steps at these slots, or else the window around each that starts `offsets` steps before it.

    A window that its episode cuts short is padded, and its steps share the padding's weight. So if slots and offsets
    are uniform, an episode's first and last steps count as much as any.
    """
    if window is None:
        steps = gather(storage, slots, horizon)
        return Sample(steps if weight is None else steps | {"weight": weight}, slots)
    xp, length, burn_in = storage.xp, window.length, window.burn_in or 0
    earlier = storage.walk(storage.preceding, slots, length - 1 + burn_in)
    # How far before the slot the window starts, and its burn-in.
    ahead = xp.minimum(offsets[:, None], _moves(storage, earlier))
    origin = xp.minimum(ahead + burn_in, _moves(storage, earlier))
    first = xp.take_along_axis(earlier, origin, axis=1)[:, 0]
    chain = storage.walk(storage.following, first, burn_in + length + horizon.n_step - 2)
    end, time = _moves(storage, chain), xp.arange(length, dtype="int32")
    last = xp.minimum(origin - offsets[:, None] + length - 1, end)
    position, count = xp.minimum(origin - ahead + time, last), last - (origin - ahead) + 1
    share = length // count + storage.cast((time - ahead) % count < length % count, "int32")

    def by_window(values: Tensor) -> Tensor:
        return xp.reshape(values, (slots.shape[0], -1, *values.shape[1:]))

    rows = xp.take_along_axis(chain, position, axis=1)
    steps = gather(storage, xp.reshape(rows, (-1,)), horizon)
    layout = storage.spec.observations
    observed = {name: steps.pop(name) for name in ("observation", "next_observation")}
    steps = {name: by_window(values) for name, values in steps.items()}
    # Their mean over the real steps is 1.
    steps["weight"] = storage.cast(xp.where(time < count, share, 0), "float32")
    steps["weight"] *= xp.mean(storage.cast(count, "float32")) / length
    if weight is not None:
        steps["weight"] *= weight[:, None]
    if window.burn_in is None:
        steps |= {name: layout.nest(list(map(by_window, layout.flatten(nest)))) for name, nest in observed.items()}
        state = storage.state(xp.reshape(rows, (-1,)))
        return Sample(steps, rows, None if state is None else by_window(state))
    pairs = zip(storage.observation(first).leaves, storage.next_observation(xp.reshape(chain, (-1,))).leaves)
    leaves = tuple(xp.concatenate([start[:, None], by_window(rest)], axis=1) for start, rest in pairs)
    positions = (storage.cast(each, "int32") for each in (position, xp.minimum(position + horizon.n_step, end + 1)))
    return Sample(steps, rows, storage.state(first), History(leaves, *positions))


def _moves(storage: Storage, walks: Tensor) -> Tensor:
    """As a column, how many steps each walk took before it met the edge of its episode."""
    moved = storage.cast(storage.xp.not_equal(walks[:, 1:], walks[:, :-1]), "int32")
    return storage.xp.sum(moved, axis=1, keepdims=True)

"""Replay against a plain list of steps, over seeded random histories."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from kerasrl import PrioritizedReplayBuffer, ReplayBuffer
from kerasrl.experience.batches import Horizon
from kerasrl.experience.trajectory import Trajectory
from kerasrl.spaces.observations import Observation
from kerasrl.spaces.spec import Spec

GAMMA = 0.9
# For each kind of observation: its shape, and the axis and channels of its stack.
KINDS = {"vector": ((3,), 0, 3), "first": ((4, 6, 5), 0, 1), "last": ((13, 5, 3), 2, 1), "colour": ((6, 7, 5), 0, 3)}


def bound(replay, shape, n_step=1):
    spec = Spec(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))
    replay._make_storage(spec)
    replay.owner = SimpleNamespace(rng=np.random.default_rng(0), horizon=lambda: Horizon(GAMMA, n_step))
    return replay


def history(rng, kind, count, streams, end_rate=0.25, jump_rate=0.1):
    """Steps of several environments in a random order. Now and then a stack does not shift."""
    shape, axis, channels = KINDS[kind]
    current, steps = {}, []
    for _ in range(count):
        stream = int(rng.integers(streams))
        before = current.get(stream, rng.integers(256, size=shape, dtype=np.uint8))
        after = rng.integers(256, size=shape, dtype=np.uint8)
        if rng.random() >= jump_rate:
            np.moveaxis(after, axis, 0)[:-channels] = np.moveaxis(before, axis, 0)[channels:]
        ended = rng.random() < end_rate
        steps.append((before, len(steps) % 2, rng.normal(), after, ended and rng.random() < 0.5, ended, stream))
        current[stream] = after
        if ended:
            del current[stream]
    return steps


def add(replay, steps, consecutive=True):
    before, action, reward, after, terminated, ended, stream = map(np.array, zip(*steps))
    stream = stream + 1 if consecutive else -stream
    replay._add(
        Trajectory(Observation((before,)), action, reward, Observation((after,)), terminated, ended, None, stream, {})
    )


def window(steps, first, n_step):
    chain = [steps[first]]
    for step in steps[first + 1 :]:
        if len(chain) < n_step and not chain[-1][5] and step[6] == chain[0][6]:
            chain.append(step)
    reward = sum(GAMMA**index * step[2] for index, step in enumerate(chain))
    return reward, 0 if chain[-1][4] else GAMMA ** len(chain), chain[-1][3]


def assert_holds(replay, steps, n_step):
    serials = np.arange(len(steps))[-replay.capacity :]
    assert len(replay) == len(serials)
    batch = replay.get(serials % replay.capacity)
    for row, serial in enumerate(serials):
        reward, discount, following = window(steps, serial, n_step)
        assert np.array_equal(batch["observation"][row], steps[serial][0])
        assert np.array_equal(batch["next_observation"][row], following)
        assert batch["action"][row] == steps[serial][1]
        assert (batch["reward"][row], batch["discount"][row]) == pytest.approx((reward, discount), abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(12))
def test_every_window_equals_the_reference(kind, seed):
    rng = np.random.default_rng(seed)
    capacity, n_step = int(rng.integers(1, 30)), int(rng.integers(1, 6))
    replay = bound(ReplayBuffer(capacity), KINDS[kind][0], n_step)
    steps, done = history(rng, kind, 120, streams=int(rng.integers(1, 5))), 0
    while done < len(steps):
        size = int(rng.integers(1, 40))
        add(replay, steps[done : done + size], consecutive=seed % 2 == 0)
        done += size
        assert_holds(replay, steps[:done], n_step)
    assert replay.storage.frames.spare_used <= 3 * capacity


def test_windows_stop_at_episode_ends_and_at_the_write_position():
    replay = bound(ReplayBuffer(7), (1,), n_step=5)
    steps = [([i], 0, 1.0, [100 + i if i % 3 == 2 else i + 1], False, i % 3 == 2, 0) for i in range(11)]
    for step in steps:
        add(replay, [step])
    batch = replay.get(np.arange(4, 11) % 7)
    assert batch["next_observation"][:, 0].tolist() == [105, 105, 108, 108, 108, 11, 11]
    np.testing.assert_allclose(batch["reward"], [1.9, 1, 2.71, 1.9, 1, 1.9, 1], rtol=1e-6)


@pytest.mark.parametrize("kind", ["first", "last", "colour"])
def test_a_stack_stores_each_image_once(kind):
    shape, axis, channels = KINDS[kind]
    replay = bound(ReplayBuffer(1000), shape)
    add(replay, history(np.random.default_rng(0), kind, 1000, streams=2, end_rate=0.005, jump_rate=0))
    image = np.prod(shape) * channels / shape[axis]
    assert sum(array.nbytes for array in replay.storage.arrays().values()) < 1000 * (1.05 * image + 17)


def test_priorities_set_the_shares_and_the_weights():
    replay = bound(PrioritizedReplayBuffer(5, alpha=0.5, beta=1.0), (3,))
    add(replay, history(np.random.default_rng(0), "vector", 4, streams=1))
    replay._prioritize(np.arange(4), np.array([1.0, 4, 9, 16]))
    add(replay, history(np.random.default_rng(1), "vector", 1, streams=1))
    batch = replay.sample(40_000)
    np.testing.assert_allclose(np.bincount(batch["index"]) / 40_000, np.array([1, 2, 3, 4, 4]) / 14, atol=0.01)
    np.testing.assert_allclose(batch["weight"], 1 / np.array([1, 2, 3, 4, 4])[batch["index"]], rtol=1e-4)


def test_a_replay_beyond_memory_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"needs 100,8\d\d\.\d GB"):
        bound(ReplayBuffer(10**9), (210, 480))

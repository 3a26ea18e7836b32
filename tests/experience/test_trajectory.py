"""The trajectory's functions alone, in NumPy, against plain loops."""

import numpy as np
import pytest
from gymnasium import spaces

from kerasrl.experience.trajectory import Trajectory, concatenate, end_to_end, running_returns, shuffled_pass, unrolls
from kerasrl.spaces.spec import Spec

SPEC = Spec(spaces.Box(0, 1e6, (2,)), spaces.Discrete(2))
SEEDS = pytest.mark.parametrize("seed", range(8))


def history(seed, count=60, streams=3):
    """`[step]` of streams in a random order. An observation is `[stream, how many steps it has taken]`."""
    rng, steps = np.random.default_rng(seed), Trajectory.zeros(SPEC, (count,), masked=False)
    steps.stream[:], steps.reward[:] = rng.integers(1, streams + 1, count), rng.normal(size=count)
    steps.ended[:] = rng.random(count) < 0.2
    taken = [np.count_nonzero(steps.stream[:row] == stream) for row, stream in enumerate(steps.stream)]
    steps.observation.leaves[0][:] = np.c_[steps.stream, taken]
    steps.next_observation.leaves[0][:] = steps.observation.leaves[0] + [0, 1]
    return steps


def test_a_grid_gives_its_valid_steps_in_the_order_of_time():
    grid = history(0, 12).reshape((4, 3))
    grid.valid[1, 2] = False
    np.testing.assert_array_equal(grid.steps().reward, np.delete(grid.reward.ravel(), 5))
    assert grid.steps().observation.leaves[0].shape == (11, 2)


def test_parts_join_up_again():
    steps = history(0)
    for ours, theirs in zip(concatenate([steps.at(slice(7)), steps.at(slice(7, None))]).arrays, steps.arrays):
        np.testing.assert_array_equal(ours, theirs)


def test_a_jump_an_end_and_another_stream_each_break_the_chain():
    steps = history(0, 6, streams=1)
    steps.ended[:] = [0, 1, 0, 0, 0, 0]
    steps.next_observation.leaves[0][2], steps.stream[5] = 99, 2
    assert steps.breaks().tolist() == [False, True, True, False, True]
    assert steps.starts().tolist() == [True, False, True, False, False, False]


@SEEDS
def test_running_returns_go_on_from_one_call_to_the_next(seed):
    steps, sums, expected = history(seed), {}, []
    for stream, reward, ended in zip(steps.stream, steps.reward.tolist(), steps.ended):
        expected.append(0.9 * sums.get(stream, 0.0) + reward)
        sums[stream] = 0.0 if ended else expected[-1]
    still_open = {}
    found = [running_returns(steps.at(part), 0.9, still_open) for part in (slice(25), slice(25, None))]
    np.testing.assert_allclose(np.concatenate(found), expected)


@SEEDS
@pytest.mark.parametrize("length", [1, 4])
def test_end_to_end_holds_each_step_once_and_ends_where_a_stream_does(seed, length):
    steps = history(seed)
    column = end_to_end(steps, length).at((slice(None), 0))
    assert len(column.reward) % length == 0
    assert sorted(column.reward[column.valid]) == sorted(steps.reward)
    for row in np.flatnonzero(column.valid & ~column.ended):
        assert column.valid[row + 1]
        assert (column.next_observation.leaves[0][row] == column.observation.leaves[0][row + 1]).all()
    firsts = np.flatnonzero(column.valid & (column.observation.leaves[0][:, 1] == 0))
    assert len(firsts) == 3 and not (firsts % length).any()


@SEEDS
def test_unrolls_are_the_first_to_be_complete(seed):
    stream, waiting, complete = history(seed).stream, {}, []
    for row, each in enumerate(stream):
        waiting.setdefault(each, []).append(row)
        complete += [waiting.pop(each)] if len(waiting[each]) == 4 else []
    assert unrolls(stream, 4, 5).T.tolist() == complete[:5]


@SEEDS
@pytest.mark.parametrize("length", [1, 5])
def test_a_shuffled_pass_has_each_step_once_and_keeps_episodes_whole(seed, length):
    steps = history(seed, streams=1)
    order = shuffled_pass(steps, 3, length, np.random.default_rng(seed))
    assert order.shape[1:] == (3, length) and sorted(order[order >= 0]) == list(range(60))
    for row in order.swapaxes(0, 1).reshape(3, -1) if length > 1 else ():
        assert all(steps.starts()[b] or b == a + 1 for a, b in zip(np.append(-5, row), row) if b >= 0)

"""Estimates from logs, on tasks whose true values have a closed form."""

import numpy as np
import pytest

from kerasrl.analysis import estimates, features
from kerasrl.analysis.estimates import Estimator, LoggedSteps, NotCovered, doubly_robust, margin_of_error


def episodes(states, action, reward, choices=2, propensity=None):
    """Logs from arrays whose first axes are [episode, time]."""
    count, length = reward.shape
    return LoggedSteps(
        features=states.reshape(count * length, -1).astype(np.float32),
        action=action.reshape(count * length, *action.shape[2:]),
        reward=reward.ravel(),
        ended=np.tile(np.arange(length) == length - 1, count),
        choices=choices,
        propensity=None if propensity is None else np.broadcast_to(propensity, reward.shape).ravel(),
    )


def bandit(count=1000, seed=0, effect=1.0):
    """Action 1 adds `effect`. The logs favour it where rewards are high anyway. Always taking it earns `effect`."""
    rng = np.random.default_rng(seed)
    state = rng.choice([-1.0, 1.0], (count, 1))
    chance = 0.5 + 0.3 * state
    action = (rng.random(state.shape) < chance).astype(int)
    reward = state + effect * action + rng.normal(0, 0.5, state.shape)
    return episodes(state, action, reward, propensity=np.where(action, chance, 1 - chance))


def savings(count=400, length=6):
    """Action 1 costs 1 now, and pays 3 in the next step. Always taking it earns 3 * 5 - 6 = 9, and the logs 4.5."""
    rng = np.random.default_rng(0)
    action = rng.integers(2, size=(count, length))
    saved = np.pad(action[:, :-1], [(0, 0), (1, 0)])
    return episodes(saved, action, 3 * saved - action + rng.normal(0, 0.5, saved.shape), propensity=0.5)


def dial(action, density=None):
    """One-step logs of a Box, where action `a` earns `1 - (a - 0.5) ** 2`."""
    rng = np.random.default_rng(1)
    reward = 1 - (action[:, None] - 0.5) ** 2 + rng.normal(0, 0.1, (len(action), 1))
    return episodes(rng.normal(size=reward.shape), action[:, None, None], reward, 0, density)


def always(action, steps):
    return np.full(steps.action.shape, action)


def assert_holds(result, truth, width):
    assert result["episode_return_low"] <= truth <= result["episode_return_high"]
    assert 0 < result["episode_return_high"] - result["episode_return_low"] < width


def test_one_step_scores_match_hand_worked_numbers():
    # The model's value of the policy's action, plus (policy's chance / propensity) * (reward - the model's value).
    weight, error = np.array([1 / 0.5, 0 / 0.2, 1 / 0.25]), np.array([3 - 2.0, 9 - 4.0, 0 - 1.0])
    scores = doubly_robust(np.array([2.0, 5.0, 1.0]), weight, error, np.arange(3))
    assert scores.tolist() == [4.0, 5.0, -3.0]


def test_the_estimate_matches_hand_worked_numbers_where_the_features_hide_the_cause():
    # Half of the customers pay 10 for action 1, and got it with chance 0.8. The others pay 2, and got it with 0.2.
    # No feature tells them apart, so a model says 8.4. The propensities say (4 * 10 / 0.8 + 2 / 0.2) / 10 = 6.
    rows = [(1, 10, 0.8)] * 4 + [(0, 0, 0.2), (1, 2, 0.2)] + [(0, 0, 0.8)] * 4
    action, reward, propensity = np.array(rows * 400).T[:, :, None]
    steps = episodes(np.zeros_like(reward), action.astype(int), reward, propensity=propensity)
    result = Estimator(steps).estimate(always(1, steps))
    assert result["episode_return"] == pytest.approx(6, abs=0.05)
    assert result["logged_return"] == pytest.approx(4.2)
    assert result["gain"] == pytest.approx(1.8, abs=0.05)


def test_the_margin_is_that_of_the_normal_interval_for_many_episodes():
    scores = np.random.default_rng(0).normal(5, 2, 40_000)
    assert margin_of_error(scores, 0.0, 0.95) == pytest.approx(1.96 * 2 / 200, rel=0.1)


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(("steps", "truth", "width"), [(bandit(), 1, 0.3), (savings(), 9, 1)])
def test_the_interval_holds_the_truth_and_shows_the_gain(steps, truth, width, known):
    estimator = Estimator(steps if known else steps._replace(propensity=None))
    result = estimator.estimate(always(1, steps), 0.99)
    assert estimator.estimated_propensities is not known
    assert_holds(result, truth, 1.5 * width)
    assert 0 < result["gain_low"] < result["gain"] < result["gain_high"]
    assert result["coverage"] > 0.99


def test_a_policy_may_be_probabilities():
    steps = savings()
    estimator = Estimator(steps)
    assert_holds(estimator.estimate(np.tile([0.25, 0.75], (len(steps.action), 1)), 0.99), 0.75 * 9, 1)
    assert estimator.estimate(np.eye(2)[always(1, steps)]) == pytest.approx(estimator.estimate(always(1, steps)))


def test_the_policy_changes_how_long_episodes_last():
    # Each step earns 1. An episode goes on with chance 0.5 after action 0, and 0.75 after action 1.
    rng = np.random.default_rng(0)
    action = rng.integers(2, size=4000)
    ended = np.append(rng.random(3999) > 0.5 + 0.25 * action[:-1], True)
    steps = LoggedSteps(np.zeros((4000, 1), np.float32), action, np.ones(4000), ended, 2, np.full(4000, 0.5))
    assert_holds(Estimator(steps).estimate(always(1, steps), 0.99), 4, 2)


@pytest.mark.parametrize("density", [0.5, None])
def test_box_actions(density):
    steps = dial(np.random.default_rng(0).uniform(-1, 1, 1000), density)
    result = Estimator(steps).estimate(always(0.5, steps), 0.99)
    assert_holds(result, 1, 0.2)
    assert result["gain_low"] > 0.4


def test_a_gain_is_seldom_claimed_where_there_is_none():
    logs = [bandit(200, seed, effect=0) for seed in range(20)]
    results = [Estimator(steps).estimate(always(1, steps), 0.9) for steps in logs]
    assert sum(result["gain_low"] > 0 for result in results) <= 2
    assert sum(result["episode_return_low"] <= 0 <= result["episode_return_high"] for result in results) >= 17


@pytest.mark.parametrize("reward", [0.0, 7.0])
def test_rewards_that_never_vary_give_no_sure_result(reward):
    steps = bandit(100)._replace(reward=np.full(100, reward))
    result = Estimator(steps).estimate(always(1, steps))
    assert result["episode_return"] == pytest.approx(reward)
    assert result["gain_low"] < 0 < result["gain_high"]


def test_the_scale_and_offset_of_rewards_change_nothing():
    steps = savings(100)
    plain = Estimator(steps).estimate(always(1, steps))
    assert Estimator(steps).estimate(always(1, steps)) == plain
    for scale, offset in (1e-9, 0), (1e12, 0), (1, -1e7):
        result = Estimator(steps._replace(reward=scale * steps.reward + offset)).estimate(always(1, steps))
        for key in plain.keys() - {"coverage"}:
            shift = 0 if key.startswith("gain") else 6 * offset
            assert (result[key] - shift) / scale == pytest.approx(plain[key], rel=1e-3)


def test_large_logs_are_judged_whole_by_models_of_a_sample(monkeypatch):
    monkeypatch.setattr(estimates, "_BLOCK_SIZE", 200_000)
    steps = savings(1000)
    estimator = Estimator(steps._replace(propensity=None))
    assert len(estimator._blocks) > 10
    assert_holds(estimator.estimate(always(1, steps), 0.99), 9, 1)


def test_wide_observations_and_many_actions(monkeypatch):
    monkeypatch.setattr(features, "_MAX_INPUTS", 16)
    monkeypatch.setattr(features, "_ACTION_UNITS", 4)
    rng = np.random.default_rng(0)
    action = rng.integers(10, size=(2000, 1))
    steps = episodes(rng.normal(size=(2000, 1, 100)), action, 1.0 * action, 10, 0.1)
    assert_holds(Estimator(steps).estimate(np.eye(10)[always(9, steps)], 0.99), 9, 3)


@pytest.mark.parametrize("known", [True, False])
def test_an_action_that_was_never_tried(known):
    steps = bandit()._replace(choices=3)
    estimator = Estimator(steps if known else steps._replace(propensity=None))
    with pytest.raises(NotCovered, match=r"only 0%.*tried.*at random"):
        estimator.estimate(always(2, steps))
    result = estimator.estimate(np.where(np.arange(1000) % 10, 1, 2))
    assert result["coverage"] == pytest.approx(0.9, abs=0.02)
    assert result["gain_low"] <= 0 < result["gain"]


def test_an_illegal_action_is_not_covered():
    steps = bandit()
    legal = np.column_stack([np.ones(1000, bool), (np.arange(1000) % 4 > 0) | (steps.action == 1)])
    result = Estimator(steps._replace(mask=legal)).estimate(always(1, steps))
    assert result["coverage"] == pytest.approx(legal[:, 1].mean(), abs=0.02)
    assert result["gain_low"] <= 0


@pytest.mark.parametrize("propensity", [1.0, None])
def test_logs_of_a_fixed_rule_cover_only_that_rule(propensity):
    state = np.random.default_rng(0).normal(size=(1000, 1))
    steps = episodes(state, (state > 0).astype(int), 1.0 * (state > 0), propensity=propensity)
    estimator = Estimator(steps)
    same, bolder = estimator.estimate(steps.action), estimator.estimate((state[:, 0] > -0.7).astype(int))
    assert same["coverage"] == pytest.approx(1) and same["gain_low"] < 0 < same["gain_high"]
    assert bolder["coverage"] < 0.85 and bolder["gain_low"] <= 0
    with pytest.raises(NotCovered):
        estimator.estimate(1 - steps.action)


@pytest.mark.parametrize("action", [0.0, 1.0])
def test_box_actions_between_or_beyond_the_logged_ones(action):
    rng = np.random.default_rng(0)
    steps = dial(rng.choice([-0.5, 0.5], 1000) + rng.normal(0, 0.03, 1000))
    with pytest.raises(NotCovered, match="tried"):
        Estimator(steps).estimate(always(action, steps))


@pytest.mark.parametrize("one_hot", [True, False])
def test_states_that_were_never_reached(one_hot):
    # Action 1 earns 1 and goes a step further, and action 0 goes back. The logs never see what lies at the far end.
    action, place = np.random.default_rng(0).integers(2, size=(200, 20)), np.zeros((200, 20), int)
    for time in range(1, 20):
        place[:, time] = (place[:, time - 1] + 1) * action[:, time - 1]
    steps = episodes(np.eye(20)[place] if one_hot else place / place.std(), action, 1.0 * action, propensity=0.5)
    try:
        result = Estimator(steps).estimate(always(1, steps))
    except NotCovered as error:
        assert "reached" in str(error)
    else:
        assert result["coverage"] < 0.95 and result["gain_low"] <= 0


def test_too_few_episodes():
    with pytest.raises(NotCovered, match="at least 20 episodes, and these have 19"):
        Estimator(savings(19))


def test_bad_arguments():
    steps = bandit(50)
    estimator = Estimator(steps)
    for policy in always(2, steps), always(-1, steps), always(0.5, steps), steps.action[1:], np.ones((50, 2)):
        with pytest.raises(ValueError, match="Expected the policy as"):
            estimator.estimate(policy)
    with pytest.raises(ValueError, match="between 0 and 1"):
        estimator.estimate(steps.action, 95)

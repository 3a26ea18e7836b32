"""Limits on costs from `info`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from keras import ops

import kerasrl
from tests.toys import Steady, assert_same_weights, fit, recording, small

pytestmark = pytest.mark.filterwarnings("ignore:The limit of")


class Tolls(gymnasium.Env):
    """Ten roads to choose. The first is free and earns nothing, the second earns 1, and the third earns 2.

    The second costs fuel, and the third a toll. Under limits of 3 fuel and 2 tolls, the best return is 7.
    """

    observation_space, action_space = spaces.Box(0, 10, (1,)), spaces.Discrete(3)

    def __init__(self, fuel=1.0, toll=1.0, money=1.0):
        self.fuel, self.toll, self.money = fuel, toll, money

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return [0], {}

    def step(self, action):
        self.t += 1
        info = {"fuel": self.fuel * (action == 1), "toll": self.toll * (action == 2)}
        return [self.t], self.money * action, self.t == 10, False, info


class TensorTolls(kerasrl.envs.TensorEnv):
    observation_space, action_space = Tolls.observation_space, Tolls.action_space

    def reset(self, batch_size, seed):
        return ops.zeros((batch_size, 1))

    def step(self, t, action, seed):
        costs = {name: ops.cast(ops.equal(action, road), "float32") for road, name in ((1, "fuel"), (2, "toll"))}
        return t + 1, ops.cast(action, "float32"), t[:, 0] > 8.5, costs

    def observe(self, t):
        return t


class Wearing(Steady):
    def step(self, action):
        return *super().step(action)[:4], {"wear": 2.0}


def test_it_keeps_several_limits_at_once_and_uses_them():
    agent = kerasrl.PPO(limits={"fuel": 3, "toll": 2}, hidden_units=(16,), rollout_steps=320, batch_size=40, seed=0)
    agent.compile()
    logs = fit(agent, TensorTolls(), 128_000, epochs=4)
    assert logs["fuel"][-1] < 3.15
    assert logs["toll"][-1] < 2.1
    assert logs["episode_return"][-1] > 6.4
    assert logs["toll_price"][-1] > logs["fuel_price"][-1] > 0


def test_units_change_nothing_but_the_prices():
    runs = []
    for fuel, toll, money in ((1, 1, 1), (2.0**20, 2.0**-20, 2.0**10)):
        agent = small(kerasrl.A2C, limits={"fuel": fuel, "toll": toll}, rollout_steps=512)
        runs.append(fit(agent, lambda: Tolls(fuel, toll, money), 2048))  # noqa: B023
    plain, scaled = ({key: values[-1] for key, values in logs.items()} for logs in runs)
    assert plain["fuel_price"] > 0
    for key, factor in {"fuel": 2.0**20, "fuel_price": 2.0**-10, "toll_price": 2.0**30, "loss": 1}.items():
        assert scaled[key] == pytest.approx(plain[key] * factor, rel=1e-3)


def test_rewards_are_net_of_the_priced_costs_and_a_loose_limit_has_no_price():
    agent = recording(kerasrl.A2C, limits={"wear": 4})
    price = fit(agent, Wearing(), 160)["wear_price"][-1]
    assert price > 0
    np.testing.assert_allclose(agent.seen[-1]["reward"], 1 - 2 * price, rtol=1e-6)
    agent = recording(kerasrl.A2C, limits={"wear": 11})
    logs = fit(agent, Wearing(), 160, validation_env=Wearing())
    assert (logs["wear"], logs["val_wear"], logs["wear_price"]) == ([10, 10], [10, 10], [0, 0])
    assert agent.evaluate(Wearing(), 1, verbose=0)["wear"] == 10


def test_a_limit_that_cannot_be_met_is_reported_and_files_resume_it(tmp_path):
    agent = small(kerasrl.PPO, limits={"wear": 100}, gamma=0.5, update_epochs=40)
    fit(agent, Wearing(), 160)
    assert agent.value([1]) == pytest.approx(2, rel=0.02)
    agent.limits = {"wear": 4}
    with pytest.warns(UserWarning, match='limit of 4 on "wear" is not met: episodes cost 10. Train longer'):
        fit(agent, Wearing(), 160)
    agent.save(tmp_path / "agent.keras")
    for each in (agent, loaded := kerasrl.load_agent(tmp_path / "agent.keras")):
        with pytest.warns(UserWarning, match="no policy can meet it"):
            price = fit(each, Wearing(), 2400)["wear_price"][-1]
    assert_same_weights(agent, loaded)
    assert loaded.value([1]) == pytest.approx(2 * (1 - 2 * price), rel=0.05)


def test_mistakes_are_refused_or_reported():
    with pytest.raises(ValueError, match=r'no info\["waer"\].*`limits` names it'):
        fit(small(kerasrl.A2C, limits={"waer": 4}), Wearing())
    with pytest.warns(UserWarning, match="No episode has ended"):
        fit(agent := small(kerasrl.A2C, limits={"wear": 4}), Wearing(length=None))
    with pytest.raises(ValueError, match="names in `limits` cannot change"):
        agent.limits = {"other": 4}
    for bad in (4, {}, {"wear": "4"}, {"wear": np.nan}, {"reward": 4}):
        with pytest.raises((TypeError, ValueError), match="limits"):
            kerasrl.PPO(limits=bad)
    with pytest.raises(TypeError, match="no argument limits"):
        kerasrl.DQN(limits={"wear": 4})

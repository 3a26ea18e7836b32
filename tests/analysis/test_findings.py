"""Each finding appears where its cause is planted, and none where all is well."""

import functools

import keras
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from keras.optimizers import Adam
from keras.optimizers.schedules import PolynomialDecay
from pettingzoo.classic import rps_v2

import kerasrl
from kerasrl.analysis.findings import Run
from tests.fitting.test_logged_decisions import logs_of, shop
from tests.tasks import Sign
from tests.toys import AGENTS, JIT_COMPILE, Steady, action_space_for, fit, small


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr("kerasrl.analysis.page.render", lambda *_: "")


@pytest.fixture
def printed(capsys):
    """Trains, and returns the findings that `fit` printed."""

    def run(agent, env, steps, epochs=10, **options):
        agent.fit(env, steps, epochs=epochs, verbose=2, **options)
        return [line for line in capsys.readouterr().out.splitlines() if not line.startswith("Epoch ")]

    return run


def ppo(rate=0.01, **options):
    return small(kerasrl.PPO, Adam(rate), rollout_steps=64, batch_size=64, gamma=0.0, **options)


def only(findings, *parts):
    assert len(findings) == 1 and all(part in findings[0] for part in parts), findings


@pytest.mark.parametrize("cls", [AGENTS[0], *(pytest.param(cls, marks=pytest.mark.long) for cls in AGENTS[1:])])
def test_a_healthy_run_has_none(cls, printed):
    env = functools.partial(Sign, action_space_for(cls))
    options = {"epsilon": 0.1} if cls is kerasrl.DQN else {}
    agent = small(cls, Adam(0.01), gamma=0.5, **options)
    assert printed(agent, env, 2400, validation_env=env) == []
    for history in (agent.history, pd.DataFrame(agent.history.history)):
        assert kerasrl.report(agent, env, history=history, episodes=30) == []


@pytest.mark.long
def test_a_healthy_run_on_logs_has_none(printed):
    agent = kerasrl.IQL(seed=0, hidden_units=(32,), batch_size=128, target_update_rate=0.05)
    agent.compile(jit_compile=JIT_COMPILE)
    assert printed(agent, logs_of(shop()), 800, validation_split=0.3) == []
    assert kerasrl.report(agent, logs_of(shop(seed=1)), history=agent.history) == []


def test_no_reward(printed, capsys):
    agent = ppo()
    only(printed(agent, lambda: Steady(reward=0.0), 256, 2), "never saw a reward", "In 256 steps, each one earned 0")
    # From here on, 0 might be all that there is to learn.
    assert printed(agent, lambda: Steady(reward=0.0), 256, 2) == []
    only(printed(ppo(), lambda: Steady(reward=-1.0), 256, 2), "never saw a reward", "returned -5")
    fit(ppo(), lambda: Steady(reward=0.0))
    assert capsys.readouterr().out == ""


@pytest.mark.long
def test_a_zero_sum_game_is_no_lack_of_reward(printed):
    assert printed(ppo(), rps_v2.parallel_env, 512, 2) == []


def test_last_weights_far_below_the_best(printed):
    class Wreck(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 4:
                self.model.set_weights([-w if w.shape == (16, 2) else w for w in self.model.get_weights()])

    agent, options = ppo(), {"validation_env": Sign, "callbacks": [Wreck()]}
    only(printed(agent, Sign, 1280, 5, **options), "far below the best", "fell from 3 at step")
    assert any("far below" in each for each in kerasrl.report(agent, Sign, history=agent.history.history, episodes=9))
    options["callbacks"].append(keras.callbacks.EarlyStopping("val_episode_return", 0, 9, restore_best_weights=True))
    agent = ppo()
    assert printed(agent, Sign, 1280, 5, **options) == []
    assert kerasrl.report(agent, Sign, history=agent.history.history, episodes=30) == []


def test_still_improving(printed):
    only(printed(ppo(6e-4), Sign, 6400, 5), "still improving", "1,280 steps")


def test_a_rate_of_0(printed):
    early = kerasrl.BySteps(PolynomialDecay(0.02, 1280, 0.0))
    only(printed(ppo(early), Sign, 2560), "rate of `optimizer` has been 0 since step 1,280")


@pytest.mark.long
def test_a_rate_may_end_at_0_and_a_member_is_named(printed):
    assert printed(ppo(kerasrl.BySteps(PolynomialDecay(0.02, 2560, 0.0))), Sign, 2560) == []
    team = kerasrl.Team({"player_0": ppo(), "player_1": ppo(0.0)})
    team.compile()
    only(printed(team, rps_v2.parallel_env, 256, 1), 'In the member "player_1"', "has been 0")


def test_collapsed_entropy(printed):
    assert any("stopped exploring" in each for each in printed(ppo(1.0), "CartPole-v1", 2560))


def test_values_beyond_any_return(printed):
    agent = small(kerasrl.DQN, keras.optimizers.SGD(1e-6), gamma=0.5, normalize_rewards=False, dueling=False)
    fit(agent, Sign, 32)
    agent.set_weights([w + 50 if w.shape == (2,) else w for w in agent.get_weights()])
    only(printed(agent, Sign, 64, 1), "beyond any return", "between 0 and ")


def test_good_in_training_and_bad_in_validation(printed):
    class Mirrored(Sign):
        def look(self):
            return -super().look()

    only(printed(ppo(), Sign, 2560, validation_env=Mirrored), "good in training and bad in validation")
    assert (
        printed(ppo(), functools.partial(Sign, pay=-1.0), 2560, validation_env=functools.partial(Sign, pay=-1.0)) == []
    )


def test_thin_coverage(printed):
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=400), "a": rng.choice(["a", "b"], 400), "r": rng.normal(-5, 1, 400), "p": [0.5] * 400}
    roles = {"observation": "x", "action": "a", "reward": "r", "propensity": "p", "action_space": ["a", "b", "untried"]}
    logs, agent = kerasrl.Dataset.from_table(table, **roles), small(kerasrl.DQN, keras.optimizers.SGD(1e-6))
    fit(agent, logs, 2)
    agent.set_weights([np.array([0, 0, 9]) if w.shape == (3,) else w for w in agent.get_weights()])
    with pytest.warns(UserWarning, match="no estimate"):
        only(printed(agent, logs, 2, 1, validation_split=0.3), "cover the policy thinly", "support 0%")
    found = kerasrl.report(agent, logs, history=agent.history)
    assert sum("thinly" in each for each in found) == 1 and found.verdict.startswith("The logs cannot tell")


@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Box(-2, 2, (1,))], ids=["choice", "quantity"])
def test_one_action_is_no_better_than_chance_and_worse_than_a_rule(space):
    agent = ppo(observation_space=Sign.observation_space, action_space=space)
    agent.actor.set_weights([np.zeros_like(w) for w in agent.actor.get_weights()])
    rule = {"sign": lambda seen: np.reshape(int(seen[1] > 0), space.shape)}
    worse, chance, one = kerasrl.report(agent, Sign(space), baselines=rule, episodes=50)
    assert worse.startswith('It is worse than "sign". Its gain is -1.') and chance.startswith(
        "It is no better than random"
    )
    assert 'All 150 of its decisions were action "0"' in one


def test_noise_alone_is_seldom_a_finding():
    rng, steps = np.random.default_rng(0), np.arange(1, 11) * 1000
    learned = 100 * (1 - np.exp(-steps / 1000))
    runs = [
        Run(
            {"steps": steps, "episode_return": rng.normal(learned, 3), "val_episode_return": rng.normal(learned, 5)},
            is_fresh=True,
        )
        for _ in range(500)
    ]
    assert np.mean([bool(run.findings()) for run in runs]) < 0.03


def test_a_broken_limit_and_a_baseline_that_breaks_it():
    class Costly(Sign):
        def step(self, action):
            return *super().step(action)[:4], {"cost": float(action == 0)}

    agent = ppo(observation_space=Sign.observation_space, action_space=spaces.Discrete(2), limits={"cost": 1})
    agent.actor.set_weights([np.zeros_like(w) for w in agent.actor.get_weights()])
    rules = {"sign": lambda seen: int(seen[1] > 0), "never": lambda _: 1}
    found = kerasrl.report(agent, Costly, baselines=rules, episodes=60)
    assert found.verdict.startswith("The agent, which breaks a limit,") and '"never"' in found.verdict
    assert any("An episode costs 3, where 1 is allowed" in each for each in found) and '"sign"' not in "".join(found)
    assert '"sign" breaks the limit of 1 on "cost"' in str(kerasrl.compare({**rules, "agent": agent}, Costly, 60))

import gc
import math
import sys
import weakref

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras.optimizers import SGD, Adam
from keras.optimizers.schedules import CosineDecay, PolynomialDecay

import kerasrl
from kerasrl._schedules import value_at
from kerasrl.fitting import scoring
from tests.toys import AGENTS, VECTOR, Counter, Random, Steady, assert_same_weights, fit, random_for, recording, small


@pytest.mark.parametrize(
    ("budget", "steps"),
    [
        ({"steps": 200}, [32, 48, 64, 80, 112, 128, 144, 160, 192, 208]),
        ({"steps": 40}, [32, 48]),
        ({"steps": 64, "epochs": 2}, [32, 64]),
        ({"steps": 62, "steps_per_epoch": 30}, [32, 64]),
        ({"epochs": 3, "steps_per_epoch": 20}, [32, 48, 64]),
        ({"epochs": 3, "steps_per_epoch": 2}, [16, 32, 48]),
        ({"steps": 96, "epochs": 3, "initial_epoch": 2}, [32]),
        ({"steps": 30.0, "epochs": 1, "num_envs": 5}, [40]),
    ],
)
def test_budgets(budget, steps):
    assert recording(kerasrl.A2C).fit(Counter, verbose=0, **budget).history["steps"] == steps


def test_episode_figures_and_info_keys():
    logs = fit(recording(kerasrl.DQN), Counter(), 32, info_keys=["step"], validation_env=Counter, validation_episodes=2)
    assert logs["episode_return"] == [66, 216]
    assert (logs["episodes"], logs["episode_length"], logs["step"], logs["val_step"]) == ([5, 10], *[[3, 3]] * 3)
    assert logs["reward_per_step"][0] == (330 + 51) / 16
    assert logs["val_episode_return"] == [21, 81]
    assert logs["replay_size"] == [16, 32]
    assert all(0 < env < 16 / rate for env, rate in zip(logs["env_seconds"], logs["steps_per_second"]))


def test_logs_keep_their_keys_and_their_last_values():
    agent = small(kerasrl.DQN, warmup_steps=20, compile_with={"metrics": ["mae"]})
    logs = fit(agent, Steady(length=20), 80, epochs=5, validation_env=Steady, validation_freq=2)
    assert {len(values) for values in logs.values()} == {5}
    for key in ("episode_return", "loss", "q_value", "mae", "val_episode_return"):
        assert math.isnan(logs[key][0])
        assert np.isfinite(logs[key][1:]).all()


def test_an_environment_that_never_ends(monkeypatch):
    monkeypatch.setattr(scoring, "STEP_CAP", 300)
    agent = recording(kerasrl.A2C)
    assert fit(agent, Steady(length=None, reward=2.0))["reward_per_step"] == [2, 2]
    with pytest.warns(UserWarning, match="not ended after 300 steps"):
        assert agent.evaluate(Steady(length=None), verbose=0)["episode_return"] == 300
    assert agent.evaluate(Steady(length=None), 2, max_episode_steps=400, verbose=0)["episode_length"] == 400


def test_evaluate_gives_each_environment_its_share():
    agent = recording(kerasrl.A2C)
    env = gymnasium.vector.SyncVectorEnv([lambda: Steady(length=1), lambda: Steady(length=9)])
    result = agent.evaluate(env, 4, return_episodes=True, verbose=0)
    assert (result["episode_return"], result["episode_return_std"]) == (5, 4)
    assert sorted(result["episode_lengths"]) == [1, 1, 9, 9]


def test_schedules_and_warm_up_span_fits():
    agent = small(kerasrl.DQN, epsilon=PolynomialDecay(1.0, 160, 0.0), warmup_steps=32, updates_per_step=0.1)
    epsilons = [fit(agent, Random, 16, epochs=1)["epsilon"][0] for _ in range(10)]
    np.testing.assert_allclose(epsilons, np.linspace(0.9, 0, 10), atol=1e-6)
    assert agent.updates == int(agent.optimizer.iterations) == 12


@pytest.mark.parametrize("schedule", [PolynomialDecay(1.0, 70, 0.1, power=2), CosineDecay(1.0, 70)])
def test_schedule_values_are_those_of_keras(schedule):
    assert [value_at(schedule, n) for n in (0, 30, 99)] == pytest.approx([float(schedule(n)) for n in (0, 30, 99)])


def test_by_steps_counts_environment_steps():
    class Watching(kerasrl.SAC):
        def train_step(self, data):
            return {"rate": self.critic_optimizer.learning_rate, **super().train_step(data)}

    agent = small(Watching, Adam(kerasrl.BySteps(PolynomialDecay(0.1, 100, 0.0)), clipnorm=2.0))
    assert fit(agent, random_for(kerasrl.SAC), 48, epochs=3)["rate"][1:] == pytest.approx([0.068, 0.052])
    assert [(float(o.learning_rate), o.clipnorm) for o in agent.optimizer.optimizers] == [pytest.approx((0.052, 2))] * 3


@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.long
def test_everything_is_traced_once_with_xla(cls):
    calls = []

    class Traced(cls):
        def train_step(self, data):
            calls.append("train_step")
            return {**super().train_step(data), "seen": getattr(self, "entropy_weight", 0.0)}

    class Counting(keras.Layer):
        def call(self, x):
            calls.append("call")
            return x

    options = {"entropy_weight": 0.5} if hasattr(cls, "entropy_weight") else {}
    agent = small(Traced, encoder=keras.Sequential([Counting()]), compile_with={"jit_compile": True}, **options)
    # All episodes reach their limit together, since JAX traces once for each power of two of final observations.
    fit(agent, random_for(cls), 200, validation_env=random_for(cls), max_episode_steps=4)
    agent.act(np.zeros(3), deterministic=False)
    agent.predict(np.zeros((5, 3)))
    assert calls.count("train_step") == 1
    calls.clear()
    for name in {"entropy_weight", "epsilon", "clip_range"} & set(dir(cls)):
        setattr(agent, name, 0.25)
    logs = fit(agent, random_for(cls), 200, validation_env=random_for(cls), max_episode_steps=4)
    agent.act([0, 1, 0], deterministic=False)
    agent.predict(np.zeros((7, 3), int))
    assert not calls
    assert logs["seen"] == [0.25 if options else 0] * 2


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.DQN, kerasrl.TD3])
def test_an_eager_run_equals_the_compiled_one(cls):
    options = {"rollout_steps": 8} if cls is kerasrl.PPO else {}
    eager, compiled = small(cls, compile_with={"run_eagerly": True}, **options), small(cls, **options)
    logs = [fit(agent, random_for(cls), 32) for agent in (eager, compiled)]
    assert logs[0]["episode_return"] == pytest.approx(logs[1]["episode_return"], abs=1e-4, nan_ok=True)
    for ours, theirs in zip(eager.get_weights(), compiled.get_weights()):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.slow
def test_one_seed_gives_one_run_with_or_without_validation(cls):
    def make():
        env = random_for(cls)()
        return gymnasium.wrappers.TransformReward(env, lambda reward: reward + np.random.normal())

    agents = [small(cls, seed=3), small(cls, seed=3)]
    for agent, validation_env in zip(agents, (None, make)):
        np.random.seed(0)
        fit(agent, make, validation_env=validation_env)
    assert_same_weights(*agents)


def test_no_seed_follows_keras():
    seeds = []
    for seed in (1, 1, 2):
        keras.utils.set_random_seed(seed)
        seeds.append(kerasrl.PPO().seed)
    assert seeds[0] == seeds[1] != seeds[2]


def test_validation_uses_the_same_seeds_each_epoch():
    logs = fit(small(kerasrl.A2C, SGD(0.0), normalize_observations=False), Random, validation_env=Random)
    assert logs["val_episode_return"][0] == logs["val_episode_return"][1]


def test_loss_and_metrics_compare_values_with_targets():
    options = {"loss": keras.losses.MeanAbsoluteError(), "metrics": ["mae", keras.metrics.RootMeanSquaredError()]}
    logs = fit(small(kerasrl.A2C, compile_with=options), Random)
    assert logs["mae"] == pytest.approx(logs["critic_loss"])
    assert logs["root_mean_squared_error"][0] > logs["mae"][0]


def test_one_optimizer_for_two_agents_and_two_compiles():
    optimizer = Adam(0.01)
    first, second = small(kerasrl.DQN, optimizer), small(kerasrl.DQN, optimizer)
    for agent in (first, second):
        fit(agent, Random)
    assert_same_weights(first, second)
    first.compile(optimizer, jit_compile=False)
    fit(first, Random)
    assert first.optimizer is optimizer
    assert (int(optimizer.iterations), int(second.optimizer.iterations)) == (28, 12)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: kerasrl.PPO().fit(Random), r"Call `agent.compile\(\)`"),
        (lambda: kerasrl.PPO(gamma=1.5), "`gamma`.*at most 1.*1.5"),
        (lambda: kerasrl.DQN(batch_size=0), "`batch_size`.*at least 1"),
        (lambda: kerasrl.DQN(epsilon="high"), "`epsilon` to be a number"),
        (lambda: kerasrl.PPO(hidden_units=64), r"such as \(64, 64\)"),
        (lambda: kerasrl.PPO(learning_rate=0.1), "no argument learning_rate. Give it to the optimizer"),
        (lambda: kerasrl.SAC(replay=1000), "ReplayBuffer"),
        (lambda: kerasrl.PPO().act([0]), "does not know its spaces"),
        (lambda: kerasrl.PPO().compile(1e-3), "Adam"),
        (lambda: fit(small(kerasrl.DQN, compile_with={"actor_optimizer": "sgd"}), Random), "optimizers are"),
        (lambda: fit(small(kerasrl.PPO), np.zeros((9, 3))), "Gymnasium id"),
        (lambda: fit(small(kerasrl.PPO), Random, -5), "`steps`"),
        (lambda: fit(small(kerasrl.PPO), Random, 100, steps_per_epoch=10), "Any two"),
        (lambda: fit(small(kerasrl.PPO), Random(), num_envs=4), "already made"),
        (lambda: fit(small(kerasrl.PPO), lambda env=Random(): env), "one object twice"),  # noqa: B008
        (lambda: fit(small(kerasrl.PPO), (env := Random()), validation_env=env), "training environment itself"),
        (lambda: fit(small(kerasrl.PPO), Random, validation_env=Counter), "`validation_env` has Box"),
        (lambda: fit(small(kerasrl.PPO, action_space=spaces.Discrete(3)), Random), r"built for.*Discrete\(3\)"),
        (lambda: fit(small(kerasrl.PPO), Random, info_keys=["loss"]), "no other log has"),
        (
            lambda: fit(small(kerasrl.PPO, rollout_steps=10**8), lambda: Random(spaces.Box(0, 1, (5000,)))),
            "A rollout of .* GB",
        ),
        (lambda: fit(small(kerasrl.DQN, replay=kerasrl.ReplayBuffer(10**12)), Random), "A replay of .* GB"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_predict_and_act_check_their_input():
    agent = kerasrl.PPO(observation_space=VECTOR, action_space=spaces.Discrete(2))
    for call, message in [
        (lambda: agent.predict(np.zeros(3)), "one observation, with no batch axis.*use `act`"),
        (lambda: agent.predict(np.zeros((2, 4))), r"Expected shape \(2, 3\)"),
        (lambda: agent.act(np.zeros((1, 3))), "a batch of observations.*`predict` takes a batch"),
        (lambda: agent.value(np.zeros((2, 3))), "a batch of observations"),
        (lambda: agent.act((np.zeros(3), {})), r"observation, info = env.reset\(\)"),
        (lambda: agent.act(np.zeros(4)), r"Expected shape \(3,\)"),
        (lambda: agent.act([0, np.nan, 0]), "NaN"),
        (lambda: agent.action_values(np.zeros(3)), "as DQN has"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_output_suits_a_log_file_and_a_terminal(capsys, monkeypatch):
    agent = recording(kerasrl.A2C)
    fit(agent, Counter, verbose="auto")
    lines = capsys.readouterr().out.split("\n")
    assert len(lines) == 3
    assert lines[0].startswith("Epoch 1/2 - steps: 32 - episode_return: 6 ")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    fit(agent, Counter, verbose="auto")
    assert "100%" in capsys.readouterr().out
    agent.summary()
    assert "critic" in capsys.readouterr().out


@pytest.mark.parametrize("cls", [kerasrl.DQN, kerasrl.PPO])
def test_a_dropped_agent_is_freed(cls):
    agent = small(cls)
    fit(agent, random_for(cls))
    agent.act(np.zeros(3))
    references = [weakref.ref(agent), *map(weakref.ref, agent.weights)]
    del agent
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)

"""What `fit` says of a `TensorEnv` that is wrong, that changes, or that cannot be compiled into the loop."""

import types

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from keras import ops

import kerasrl
from benchmarks import twins
from tests.tensor_toys import Counter, Random, Steady
from tests.toys import fit, small


def broken(**methods):
    return type("Broken", (Random,), methods)()


def stepping(step):
    return broken(step=lambda self, state, action, seed: step(state))


def count_calls(self, state, action, seed):
    self.calls = getattr(self, "calls", 0) + 1
    return state, 0.0, False, {}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (stepping(lambda s: (s, np.sin(s[:, 0]), False, {})), r"Broken.step` hands a tensor to NumPy"),
        (stepping(lambda s: (s, float(s[0, 0]), False, {})), r"Broken.step` (hands|uses) a tensor"),
        (stepping(lambda s: (s, 1.0 if s[0, 0] > 0 else 0.0, False, {})), r"Python `if`.*keras.ops.where"),
        (stepping(lambda s: (ops.concatenate([s, s], 1), 0.0, False, {})), r"changed state from float32\[8, 3\] to"),
        (stepping(lambda s: (ops.cast(s, "int32"), 0.0, False, {})), r"to int32\[8, 3\]"),
        (stepping(lambda s: ({"s": s}, 0.0, False, {})), r"`reset` gave a state with the parts"),
        (stepping(lambda s: (s, 0.0, False, False, {})), r"\(state, reward, terminated, info\).*5 values"),
        (stepping(lambda s: (s, s, False, {})), r"the reward to have the shape \(8,\)"),
        (stepping(lambda s: (s, ops.sum(s), False, {})), "one number for all copies"),
        (stepping(lambda s: (s, np.random.normal(size=8), False, {})), "two results.*keras.random"),
        (stepping(lambda s: (s, np.random.default_rng().normal(), False, {})), "two results"),
        (stepping(lambda s: (s + 5, 0.0, False, {})), r"observation = .*member of Box"),
        (stepping(lambda s: (s, 0.0, False, {"action_mask": s[:, :2] > -9})), r"method `action_mask\(state\)`"),
        (broken(step=count_calls), "changes `calls` as it runs"),
        (broken(observe=lambda self, s: s[:, :2]), r"observation to have the shape \(8, 3\)"),
        (broken(observe=lambda self, s: s * np.nan), "NaN in observation"),
        (broken(observe=lambda self, s: s[:, 0], observation_space=spaces.Discrete(2)), "whole numbers"),
        (broken(reset=lambda self, size, seed: (ops.zeros((size, 3)), 0)), r"state\[1\], to have .* a row for each"),
        (broken(action_mask=lambda self, s: s > 0), r"action mask to have the shape \(8, 2\)"),
        (broken(action_mask=lambda self, s: s[:, :2] > 9), "no legal action"),
        (broken(action_masks=lambda self, s: s[:, :2] > 0), "`action_masks`, which looks like"),
        (broken(action_mask=lambda self, s: ops.ones((8, 2, 2))), r"Received: \(8, 2, 2\)"),
        (broken(observation_space=None), "no `observation_space`"),
    ],
)
def test_mistakes_are_named_before_training(env, message):
    agent = small(kerasrl.A2C)
    with pytest.raises((TypeError, ValueError), match=message):
        fit(agent, env)
    assert agent.steps == 0


def test_a_validation_env_is_checked_before_training_too():
    agent = small(kerasrl.A2C)
    with pytest.raises(TypeError, match="NumPy"):
        fit(agent, Random(), validation_env=stepping(lambda s: (s, np.sin(s[:, 0]), False, {})))
    assert agent.steps == 0


def test_workers_are_refused():
    with pytest.raises(ValueError, match="Leave out `workers`"):
        fit(small(kerasrl.A2C), Random, workers=2)


class Spoiled(Steady):
    """The second copy's 21st step gives NaN."""

    observation_space, max_episode_steps = spaces.Dict(prices=spaces.Box(0, np.inf, (1,))), None

    def step(self, state, action, seed):
        due = ops.logical_and(state == 21, ops.arange(state.shape[0])[:, None] == 1)
        return ops.where(due, np.nan, state + 1), 1.0, False, {}

    def observe(self, state):
        return {"prices": state}


@pytest.mark.parametrize("cls", [kerasrl.A2C, kerasrl.DQN])
@pytest.mark.slow
def test_a_nan_is_reported_in_its_cycle_and_spoils_nothing(cls, tmp_path):
    agent = small(cls, normalize_observations=True, normalize_rewards=True, compile_with={"jit_compile": True})
    with pytest.raises(ValueError, match=r'Environment 1 returned NaN .* observation\["prices"\] at step 42'):
        fit(agent, Spoiled(), 640, num_envs=2)
    assert agent.steps == 32
    assert all(np.isfinite(variable.numpy()).all() for variable in agent.variables + agent.optimizer.variables)
    agent.save(tmp_path / "agent.keras")
    if cls is kerasrl.DQN:
        steps = kerasrl.load_agent(tmp_path / "agent.keras").replay.get(np.arange(32))
        assert steps["observation"]["prices"].ravel().tolist() == np.arange(1, 17).repeat(2).tolist()


def test_a_diverged_loss_stops_the_call():
    class Exploding(kerasrl.A2C):
        def compute_losses(self, data):
            loss, logs = super().compute_losses(data)
            return loss + ops.where(self.steps == 48, np.nan, 0.0), logs

    agent = small(Exploding)
    with pytest.raises(FloatingPointError, match="at step 48"):
        fit(agent, Random(), 640)


class Hook(keras.callbacks.Callback):
    def on_env_step(self, step, logs):
        assert logs["reward"] == logs["observation"][1] + 1 == logs["info"]["cost"] / 10


class OwnSampling(kerasrl.DQN):
    def sample_batch(self):
        return self.replay.get(np.zeros(self.batch_size, int))


@pytest.mark.parametrize(
    ("make", "callbacks", "reason"),
    [
        (lambda: small(kerasrl.IMPALA), [Hook()], "Hook has `on_env_step`"),
        (lambda: small(OwnSampling), [], "your own sampling"),
        (lambda: small(kerasrl.DQN, replay=kerasrl.ReplayBuffer(8)), [], "more steps than the replay"),
        (lambda: small(kerasrl.A2C, compile_with={"run_eagerly": True}), [], "run_eagerly"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_compiled_runs_from_the_host_and_says_why(make, callbacks, reason):
    with pytest.warns(UserWarning, match="stepped from Python") as caught:
        logs = fit(make(), Counter(), 32, epochs=1, num_envs=2, callbacks=callbacks, info_keys=["cost"])
    assert [reason in str(warning.message) for warning in caught if "Python" in str(warning.message)] == [True]
    assert logs["cost"] == pytest.approx([10 * logs["episode_length"][0]])
    assert np.isfinite(logs["loss"]).all()


def test_a_changed_attribute_or_variable_takes_effect():
    class Curriculum(Steady):
        def step(self, state, action, seed):
            return state, self.reward + self.bonus * state[:, 0], False, {}

    env = Curriculum()
    env.bonus = keras.Variable(0.0)
    deeds = [lambda: env.bonus.assign(10.0), lambda: setattr(env, "reward", 2.0), lambda: None]
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: deeds[epoch]())
    agent = small(kerasrl.A2C)
    logs = fit(agent, env, 96, epochs=3, validation_env=env, validation_episodes=2, callbacks=[callback])
    assert logs["reward_per_step"] == logs["val_reward_per_step"] == [1, 11, 12]
    assert fit(agent, Steady(reward=3.0), max_episode_steps=2)["episode_return"] == [6, 6]


class Nested(Steady):
    """Keeps what it pays where no search of its attributes would find it."""

    def __init__(self, settings):
        super().__init__()
        self.settings = lambda: settings

    def step(self, state, action, seed):
        settings = self.settings()
        table = ops.take(settings.table, ops.cast(state[:, 0], "int32") + 500)
        paid = ops.cond(ops.sum(state) > -1, lambda: table + settings.fee, lambda: table)
        return state, paid + settings.bonus, False, {}


def nested_settings():
    return types.SimpleNamespace(fee=1.0, table=np.zeros(1000, "f"), bonus=keras.Variable(np.float32(0)))


@pytest.mark.slow
def test_edits_at_any_depth_take_effect_and_nothing_else_compiles_again():
    traces, settings = [], nested_settings()

    class Counting(kerasrl.A2C):
        def compute_losses(self, data):
            traces.append(self.epoch)
            return super().compute_losses(data)

    def edit(epoch, _):
        Counting.epoch = epoch + 1
        [lambda: settings.bonus.assign(10.0), lambda: settings.table.fill(100), lambda: None][epoch]()

    Counting.epoch, env, agent = 0, Nested(settings), small(Counting)
    logs = fit(agent, env, 96, epochs=3, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=edit)])
    assert logs["reward_per_step"] == [1, 11, 111]
    assert set(traces) == {0, 2}
    assert fit(agent, Nested(nested_settings()), 32, epochs=1)["reward_per_step"] == [1]


def test_an_ordinary_copy_follows_edits_from_its_next_episode():
    settings = nested_settings()
    env, rewards = Nested(settings).as_gymnasium(), []
    for edit in ({}, {"fee": 2.0}, {"bonus": keras.Variable(5.0)}):
        vars(settings).update(edit)
        env.reset()
        rewards.append(env.step(0)[1])
    assert rewards == [1, 2, 7]


def test_evaluation_is_seeded_and_scores_whole_episodes():
    agent = small(kerasrl.A2C)
    first, again, other = (
        agent.evaluate(Counter(), 30, seed=seed, return_episodes=True, verbose=0) for seed in (0, 0, 1)
    )
    assert first == again != other
    assert set(zip(first["episode_returns"], first["episode_lengths"])) == {(6, 3), (10, 4)}


@pytest.mark.parametrize("name", ["CartPole", "Pendulum"])
def test_a_twin_moves_as_gymnasiums_own(name):
    ours, theirs = getattr(twins, name)().as_gymnasium(), gymnasium.make(f"{name}-v1")
    check_env(ours, skip_render_check=True)
    observation, _ = ours.reset(seed=0)
    theirs.reset(seed=0)
    theirs.unwrapped.state = (
        observation if name == "CartPole" else np.array([np.arctan2(*observation[1::-1]), observation[2]])
    )
    theirs.action_space.seed(0)
    for _ in range(30):
        action = theirs.action_space.sample()
        found, expected = ours.step(action), theirs.step(action)
        np.testing.assert_allclose(found[0], expected[0], atol=1e-3)
        assert found[1:4] == pytest.approx(expected[1:4], abs=1e-3)
        if found[2]:
            break

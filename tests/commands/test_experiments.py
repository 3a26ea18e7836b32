"""What surrounds training: figures from infos, several validation sets, parallel evaluation, and `collect`."""

import gymnasium
import keras
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import kerasrl
from tests import tensor_toys
from tests.agents.test_masks import Masked
from tests.games import ORDERS
from tests.toys import Counter, Random, Steady, fit, recording, small


class Costs(Steady):
    """Episodes of 5 steps, which cost 1, 4, 2, 0 and 3. Only the second has a fine."""

    def step(self, action):
        *result, _ = super().step(action)
        cost = [1, 4, 2, 0, 3][self.t - 1]
        info = {"bill": dict.fromkeys(("sum", "mean", "max", "last"), cost), "a.b": 7, "a": {"b": 8}}
        return *result, info | ({"fine": 5, "why": "late"} if self.t == 2 else {})


REDUCED = {f"bill.{how}": how for how in ("sum", "mean", "max", "last")} | {"fine": "mean", "a.b": "last"}
EXPECTED = dict(zip(REDUCED, (10, 2, 4, 3, 5, 7)))


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.IMPALA, kerasrl.DQN])
@pytest.mark.parametrize("make", [Costs, lambda: gymnasium.vector.SyncVectorEnv([Costs] * 2)], ids=["one", "vector"])
@pytest.mark.slow
def test_info_keys_are_reduced_over_each_episode(cls, make, capsys):
    logs = fit(recording(cls), make, 160, info_keys=REDUCED, validation_env=make, verbose=2)
    for key, value in EXPECTED.items():
        assert logs[key] == logs[f"val_{key}"] == [value] * 2
    assert "bill.sum: 10 - " in (printed := capsys.readouterr().out) and "val_bill.max: 4 - " in printed


def test_a_compiled_environment_reduces_as_the_host_does():
    class Nested(tensor_toys.Counter):
        max_episode_steps = 3

        def step(self, state, action, seed):
            *result, info = super().step(state, action, seed)
            return *result, {"bill": dict.fromkeys(("sum", "mean", "max", "last"), info["cost"])}

    keys = {key: how for key, how in REDUCED.items() if key.startswith("bill")}
    logs = fit(small(kerasrl.A2C), Nested(), num_envs=2, info_keys=keys, validation_env=Nested())
    for key, value in zip(keys, (60, 20, 30, 30)):
        assert logs[key] == logs[f"val_{key}"] == [value] * 2


def test_each_player_has_a_sum_of_its_own():
    # "a" hears of its steps at the ticks 2, 4 and 5, and "b" at 3 and 5.
    logs = small(kerasrl.A2C).evaluate(ORDERS["in turn"], 2, info_keys={"tick": "sum"}, verbose=0)
    assert logs["tick"] == (11 + 8) / 2


def test_a_sum_counts_episodes_without_the_key_and_says_if_none_has_it():
    class Rare(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"goal": 1} if self.state[0] == 0 else {}

    with pytest.warns(UserWarning, match='names "gaol"'):
        logs = small(kerasrl.DQN).evaluate(Rare(), 4, info_keys={"goal": "sum", "gaol": "max"}, verbose=0)
    assert logs["goal"] == 3 / 4 and np.isnan(logs["gaol"])
    with pytest.raises(ValueError, match=r"info_keys.*goal.*one of"):
        fit(small(kerasrl.DQN), Rare, info_keys={"goal": "total"})


def test_several_validation_sets(tmp_path):
    best = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", "val_rich_episode_return", save_best_only=True)
    sets = {"poor": Steady, "rich": Steady(reward=3.0)}
    history = small(kerasrl.A2C).fit(Steady, 64, epochs=2, validation_env=sets, callbacks=[best], verbose=0)
    logs = history.history
    assert (logs["val_poor_episode_return"], logs["val_rich_episode_return"], best.best) == ([5, 5], [15, 15], 15)
    lines = kerasrl.plot_history(history).axes[0].lines
    assert [line.get_label() for line in lines] == ["training", "poor", "rich"]
    stop = keras.callbacks.EarlyStopping("val_episode_return")
    with pytest.raises(ValueError, match="val_poor_episode_return"):
        fit(small(kerasrl.A2C), Steady, validation_env=sets, callbacks=[stop])
    with pytest.raises(ValueError, match="training environment itself"):
        fit(small(kerasrl.A2C), sets["rich"], validation_env=sets)


def test_parallel_evaluation_plays_the_same_episodes():
    agent = small(kerasrl.PPO)
    options = {"seed": 3, "return_episodes": True, "verbose": 0}
    alone = agent.evaluate("CartPole-v1", 7, **options)
    assert len(set(alone["episode_returns"])) > 1
    for parallel in ({"num_envs": 3}, {"num_envs": 3, "workers": 2}):
        assert agent.evaluate("CartPole-v1", 7, **options, **parallel)["episode_returns"] == alone["episode_returns"]
    one, three = (agent.collect("CartPole-v1", 7, seed=3, num_envs=count) for count in (1, 3))
    assert np.bincount(one["episode"]).tolist() == alone["episode_lengths"]
    keras.tree.map_structure(np.testing.assert_array_equal, dict(one), dict(three))


def test_parallel_games_are_the_same_games():
    from mpe2 import simple_spread_v4

    agent, options = small(kerasrl.A2C), {"seed": 3, "return_episodes": True, "max_episode_steps": 3, "verbose": 0}
    one, two = (agent.evaluate(simple_spread_v4.parallel_env, 5, num_envs=count, **options) for count in (1, 2))
    assert one["episode_returns"] == pytest.approx(two["episode_returns"])


def test_collect_gives_whole_transitions_that_others_take():
    agent = small(kerasrl.DQN)
    data = agent.collect(Counter(), 2, info_keys=["step"])
    assert data["observation"].tolist() == [[episode, step] for episode in (0, 1) for step in (0, 1, 2)]
    assert data["next_observation"].tolist() == [[episode, step] for episode in (0, 1) for step in (1, 2, 3)]
    assert data["action"].tolist() == agent.predict(data["observation"]).tolist()
    table = pd.DataFrame({key: list(values) for key, values in data.items()})
    assert table.groupby("episode")["reward"].sum().tolist() == [6, 36]
    assert table["step"].tolist() == [1, 2, 3] * 2
    assert (table.index[table["terminated"]].tolist(), table.index[table["truncated"]].tolist()) == ([2], [5])
    assert (agent.steps, len(agent.replay)) == (0, 0)
    agent.replay.extend(data)
    assert len(agent.replay) == 6
    assert np.isfinite(agent.imitate(data, 1, verbose=0).history["loss"]).all()


def test_collect_with_masks_nests_extras_and_gaps():
    agent = small(kerasrl.DQN)
    data = agent.collect(Masked, 3, deterministic=False)
    assert data["action_mask"][np.arange(len(data["action"])), data["action"] + 1].all()
    agent.replay.extend(data)

    nested = spaces.Dict(kind=spaces.Discrete(3), rest=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Discrete(2)]))
    env = gymnasium.wrappers.TransformAction(Random(nested), lambda action: 0, nested)
    agent = small(kerasrl.PPO, extras={"t": spaces.Discrete(9)})
    data = agent.collect(env, 2)
    assert data["action"]["rest"][0].shape == data["next_observation"]["rest"][0].shape == (10, 2)
    assert data["t"].tolist() == [1, 2, 3, 4, 5] * 2
    agent.imitate(data, 1, verbose=0)

    data = small(kerasrl.A2C).collect(Costs, 1, info_keys=["fine", "why", "bill.sum"])
    np.testing.assert_array_equal(data["fine"], [np.nan, 5, np.nan, np.nan, np.nan])
    assert (data["why"].tolist()[:2], data["bill.sum"].tolist()) == ([None, "late"], [1, 4, 2, 0, 3])
    with pytest.raises(ValueError, match='No step had "fien"'):
        small(kerasrl.A2C).collect(Costs, 1, info_keys=["fien"])


def test_collect_in_a_game_and_in_a_compiled_environment():
    data = small(kerasrl.A2C).collect(ORDERS["in turn"], 1)
    steps = zip(*data["observation"][:, ::2].T, data["reward"], data["next_observation"][:, 2], data["terminated"])
    assert list(steps) == ORDERS["in turn"]().expected_steps()
    data = small(kerasrl.A2C).collect(tensor_toys.Counter(), 6, info_keys=["cost"])
    assert np.array_equal(data["next_observation"], data["observation"] + [0, 1])
    assert np.array_equal(data["cost"], 10 * data["reward"]) and data["episode"][-1] == 5


def test_the_step_hook_may_keep_next_observation():
    class Keep(keras.callbacks.Callback):
        def on_env_step(self, step, logs):
            kept.append(logs)

    kept = []
    fit(recording(kerasrl.DQN), Counter(), 16, epochs=1, callbacks=[Keep()])
    assert [logs["next_observation"].tolist() for logs in kept[:4]] == [[0, 1], [0, 2], [0, 3], [1, 1]]


def test_tensorboard_goes_on_along_steps(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    agent = small(kerasrl.SAC)
    for _ in range(2):
        board = kerasrl.callbacks.TensorBoard(tmp_path, histogram_freq=2, update_freq=2)
        make = lambda: Steady(spaces.Box(-1, 1, (1,)))  # noqa: E731
        fit(agent, make, 64, validation_env=make, callbacks=[board])

    def steps(run, ending):
        events = EventAccumulator(str(tmp_path / run)).Reload()
        tag = next(tag for tag in events.Tags()["tensors"] if tag.endswith(ending))
        return sorted({event.step for event in events.Tensors(tag)})

    assert steps("train", "epoch_episode_return") == steps("validation", "epoch_episode_return") == [32, 64, 96, 128]
    assert (steps("train", "histogram"), steps("batches", "batch_steps")) == ([32, 96], [32, 64, 96, 128])


def test_curves_of_several_seeds():
    def run(steps, offset):
        return {"steps": steps, "episode_return": [step + offset for step in steps], "loss": [np.nan, 1, 1]}

    runs = {"_a $x^$": [run([10, 20, 30], 0), run([12, 22, 32], 4)], "b": pd.DataFrame(run([1, 2, 3], 0))}
    figure = kerasrl.plot_history(runs)
    figure.canvas.draw()
    panel = figure.axes[0]
    assert panel.lines[0].get_xydata().tolist() == [[step, step + 2] for step in (12, 20, 22, 30)]
    # Two seeds give a standard error of 2, and Student's t for them is 12.706.
    corners = panel.collections[0].get_paths()[0].vertices
    assert set(np.round(corners[:, 1] - corners[:, 0], 6)) == {-23.412, 27.412}
    assert [text.get_text() for text in panel.get_legend().get_texts()] == ["_a $x^$, training", "b, training"]

"""What is stored and learned from, for every order of turns."""

import keras
import numpy as np
import pytest

import kerasrl
from tests.games import ORDERS, AtOnce, Guess, Hidden, InTurn
from tests.toys import DISCRETE, RAW, Steady, assert_same_weights, fit, recording, small


def stored(agent):
    rows = agent.replay.storage.contents()
    (seen,), (following,) = rows.observation.leaves, rows.next_observation.leaves
    np.testing.assert_array_equal(seen[:, :2], following[:, :2])
    return set(zip(seen[:, 0], seen[:, 2], rows.reward, following[:, 2], rows.terminated))


def storing(**options):
    return small(kerasrl.DQN, warmup_steps=10**6, **options)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.slow
def test_the_replay_holds_each_players_own_steps(order, masked):
    agent, game = storing(), ORDERS[order]()
    logs = fit(agent, lambda: ORDERS[order](masked=masked), 96, num_envs=2, epochs=1, info_keys=["tick"])
    expected = game.expected_steps()
    assert stored(agent) == set(expected)
    assert agent.steps == len(agent.replay) >= 96
    players = len(game.possible_agents)
    assert logs["episode_length"] == [pytest.approx(len(expected) / players)]
    # A reward from before a player's first move counts for its episode, though no step has it.
    first = {agent: next(t for t, acts in enumerate(game.script) if agent in acts) for agent in game.possible_agents}
    early = sum(game.reward(agent, t) for agent in first for t in range(game.joins.get(agent, 0), first[agent]))
    assert logs["episode_return"] == [pytest.approx((sum(step[2] for step in expected) + early) / players)]
    assert logs["tick"] == [pytest.approx(np.mean([game.leaves.get(a, len(game.script) - 1) + 1 for a in first]))]


def test_workers_store_the_same_steps():
    agents = [storing(), storing()]
    for workers, agent in zip((0, 2), agents):
        fit(agent, lambda: ORDERS["joins late"](masked=True), num_envs=3, workers=workers)
    for ours, theirs in zip(*(agent.replay.storage.arrays().values() for agent in agents)):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("order", "tick"), [("twice in a row", 4), ("in turn", 4), ("at once", 2)])
def test_a_time_limit_truncates_all_players_with_what_they_have_earned(order, tick):
    agent = storing()
    fit(agent, ORDERS[order], max_episode_steps=2)
    assert stored(agent) == set(ORDERS[order]().expected_steps(limit=tick))


def test_windows_follow_one_player():
    agent, game = storing(n_step=2, gamma=0.5), ORDERS["twice in a row"]()
    fit(agent, game, 70)
    steps = {step[:2]: step for step in game.expected_steps()}
    batch = agent.replay.sample(200)
    whole = batch["discount"] == 0.25
    assert whole.sum() > 100
    for (player, _, tick), reward in zip(batch["observation"][whole], batch["reward"][whole]):
        first = steps[player, tick]
        assert reward == first[2] + 0.5 * steps[player, first[3]][2]


@pytest.mark.parametrize("order", ORDERS)
def test_a_rollout_holds_them_too_and_no_return_crosses_to_another_player(order):
    agent = recording(kerasrl.A2C, rollout_steps=24, gamma=0.5, gae_lambda=1.0)
    fit(agent, ORDERS[order], 72, num_envs=2, epochs=1)
    steps = {step[:2]: step for step in ORDERS[order]().expected_steps()}
    assert len(agent.seen) == 3
    for data in agent.seen:
        assert data["weight"].tolist() == [1] * 24
        returns = {}
        for seen, value in zip(data["observation"].tolist(), data["return"]):
            returns.setdefault(tuple(seen), []).append(value)
        for row, (player, episode, tick) in enumerate(data["observation"].tolist()):
            _, _, reward, following, terminated = steps[player, tick]
            assert (data["reward"][row], data["discount"][row]) == (reward, 0 if terminated else 0.5)
            assert data["next_observation"][row].tolist() == [player, episode, following]
            # It goes on with that player's next step, or else with the value of what it saw next.
            rests = [agent.value([player, episode, following]), *returns.get((player, episode, following), [])]
            options = [reward + data["discount"][row] * rest for rest in rests]
            assert np.isclose(data["return"][row], options, atol=1e-3).any()


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.IMPALA])
def test_each_player_has_its_own_recurrent_state_in_acting_and_in_learning(cls):
    class Checked(cls):
        def compute_losses(self, data):
            loss, logs = super().compute_losses(data)
            gap = self.policy_and_value(data)[0].log_prob(data["action"]) - data["log_prob"]
            tick = data["observation"][:, 0, 2]
            # Only a player's first move, which is at the tick of its number, has no memory.
            is_blank = keras.ops.all(data["initial_state"] == 0, axis=1)
            wrong = keras.ops.not_equal(is_blank, tick == data["observation"][:, 0, 0])
            logs["gap"] = keras.ops.max(keras.ops.abs(gap) * data["weight"])
            return loss, logs | {"wrong": keras.ops.sum(keras.ops.cast(wrong, "float32") * data["weight"][:, 0])}

    agent = small(Checked, keras.optimizers.SGD(0.0), recurrent_units=4, rollout_steps=200, **options_of(cls), **RAW)
    agent.fit(lambda: InTurn("abc" + "aabcb" * 5), 1, num_envs=2, verbose=0)
    agent.set_weights([np.random.default_rng(0).normal(0, 0.2, w.shape) for w in agent.get_weights()])
    logs = fit(agent, lambda: InTurn("abc" + "aabcb" * 5), 600, num_envs=2)
    assert max(logs["gap"]) < 1e-4 and max(logs["wrong"]) == 0


def options_of(cls):
    return {"batch_size": 1000} if cls is kerasrl.PPO else {"unroll_length": 10}


@pytest.mark.parametrize("cls", DISCRETE)
@pytest.mark.slow
def test_every_agent_trains_with_masks_and_resumes_exactly(cls, tmp_path):
    def game():
        return ORDERS["joins late"](masked=True)

    agent = small(cls, normalize_observations=True, normalize_rewards=True)
    logs = fit(agent, game, num_envs=2, validation_env=game, validation_episodes=2)
    assert np.isfinite(logs["loss"][-1]) and logs["val_episode_return"] == logs["episode_return"]
    agent.save(tmp_path / "agent.keras")
    loaded = kerasrl.load_agent(tmp_path / "agent.keras")
    for each in (agent, loaded):
        fit(each, game, num_envs=2)
    assert_same_weights(agent, loaded)


@pytest.mark.parametrize(("cls", "options"), [(kerasrl.PPO, {}), (kerasrl.IMPALA, {"recurrent_units": 2})])
@pytest.mark.long
def test_a_central_critic_learns_a_value_that_only_the_state_shows(cls, options, tmp_path):
    class Checked(cls):
        def compute_losses(self, data):
            loss, logs = super().compute_losses(data)
            # The reward is the coin for ever, since a time limit bootstraps: 1 + 0.5 + 0.25 + ...
            error = keras.ops.abs(self.policy_and_value(data)[1] - 2 * data["reward"])
            return loss, logs | {"error": kerasrl.ops.weighted_mean(error, data["weight"])}

    def make():
        return small(Checked, keras.optimizers.Adam(0.01), central_critic=True, gamma=0.5, rollout_steps=32, **options)

    agent = make()
    assert fit(agent, Hidden, 6400, epochs=10, num_envs=2)["error"][-1] < 0.15
    with pytest.raises(ValueError, match="whole game"):
        agent.value([1.0])
    agent.save_weights(tmp_path / "agent.weights.h5")
    agent.save(tmp_path / "agent.keras")
    loaded = [make(), kerasrl.load_agent(tmp_path / "agent.keras", {"Checked": Checked})]
    loaded[0].load_weights(tmp_path / "agent.weights.h5")
    for each in (agent, *loaded):
        fit(each, Hidden, num_envs=2)
    for each in loaded:
        assert_same_weights(agent, each)
    assert agent.evaluate(Steady(), 1, verbose=0)["episode_return"] == 5
    with pytest.raises(ValueError, match="needs a PettingZoo game"):
        fit(agent, Steady())


@pytest.mark.parametrize("order", ["joins late", "at once, joining and leaving"])
def test_without_a_state_it_sees_all_who_are_present_and_exports_without_them(order, tmp_path):
    import tensorflow as tf

    agent, game = recording(kerasrl.A2C, central_critic=True), ORDERS[order]()
    fit(agent, game, 32)
    for data in agent.seen:
        for (player, episode, tick), central in zip(data["observation"], data["central_state"]):
            present = [game.joins.get(name, 0) <= tick <= game.leaves.get(name, 99) + 1 for name in "abc"]
            expected = np.array([[number, episode, tick] for number in range(3)]) * np.array(present)[:, None]
            assert central.tolist() == [*expected.ravel(), *np.eye(3)[int(player)]]
    agent.export(tmp_path / "policy")
    served = tf.saved_model.load(str(tmp_path / "policy")).signatures["serving_default"]
    assert served(observation=tf.ones((1, 3)))["action"][0] == agent.act(np.ones(3))


def test_hooks_hear_of_each_players_steps_and_of_whole_games():
    class Listener(keras.callbacks.Callback):
        steps, games = [], []

        def on_env_step(self, number, logs):
            self.steps.append((number, logs["player"], logs["observation"][2], logs["reward"]))

        def on_episode_end(self, number, logs):
            self.games.append((number, logs["player_returns"]))

    logs = fit(storing(), InTurn("aba", leaves={"a": 2, "b": 2}), 16, epochs=1, callbacks=[Listener()])
    assert Listener.steps[:3] == [(0, "a", 0, 30), (1, "a", 2, 30), (2, "b", 1, 52)]
    assert Listener.games[:2] == [(0, {"a": 60, "b": 63}), (1, {"a": 60, "b": 63})]
    assert logs["episodes"] == [len(Listener.games)]


def test_a_callback_that_plays_in_the_training_game_invents_no_step():
    agent, game = storing(), ORDERS["twice in a row"]()
    borrow = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: agent.evaluate(game, 1, verbose=0))
    fit(agent, game, 96, callbacks=[borrow])
    assert stored(agent) == set(game.expected_steps())


class Vanishes(AtOnce):
    def step(self, actions):
        result = super().step(actions)
        self.agents = self.agents[1:]
        return result


class Spoiled(InTurn):
    def reward(self, agent, tick):
        return np.nan if agent == "b" else 0.0


class Stays(InTurn):
    def _was_dead_step(self, action):
        pass


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (Guess, r'different spaces.*Team\(\{"left": kerasrl.PPO\(\), "right": kerasrl.PPO\(\)\}\)'),
        (lambda: Vanishes(["ab"] * 3), "neither a termination nor a truncation for a"),
        (lambda: Spoiled("aab"), "Environment 0 returned NaN as its reward for b at step"),
        (lambda: Stays("ab"), "as the next player, after its end"),
        (lambda: InTurn(""), "no `possible_agents`"),
    ],
)
def test_a_mistake_is_named(game, message):
    with pytest.raises(ValueError, match=message):
        fit(storing(), game)


def test_impala_learns_a_game_from_workers_that_never_wait():
    team = kerasrl.Team({name: small(kerasrl.IMPALA, keras.optimizers.Adam(0.01)) for name in ("left", "right")})
    team.compile()
    logs = fit(team, Guess, 3000, num_envs=4, workers=2)
    assert logs["policy_lag"][-1] > 0.2 and logs["actor_restarts"] == [0, 0]
    scores = team.evaluate(Guess, 20, verbose=0)
    assert scores["left_episode_return"] == 1 and scores["right_episode_return"] > 0.8

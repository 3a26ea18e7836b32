import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from tests.tasks import Line
from tests.toys import OFF_POLICY, Random, action_space_for, assert_same_weights, fit, small

NARROW = dict.fromkeys(Line.observation_space, spaces.Box(-999, 999, (1,)))


def filled(env=Line, steps=48, capacity=1000, n_step=1, extras=None, **options):
    """A DQN that has stored steps, and made no update."""
    replay = kerasrl.HindsightReplayBuffer(capacity, **options)
    agent = small(kerasrl.DQN, replay=replay, n_step=n_step, gamma=0.5, warmup_steps=10**6, extras=extras)
    fit(agent, env, steps, epochs=1)
    return agent


def columns(batch):
    """Of the relabelled rows: where each starts, its goal, where its window ends, its reward and its discount."""
    now, later = batch["observation"], batch["next_observation"]
    np.testing.assert_array_equal(now["desired_goal"], later["desired_goal"])
    found = now["observation"][:, 0], now["desired_goal"][:, 0], later["observation"][:, 0]
    return [column[found[1] != -7] for column in (*found, batch["reward"], batch["discount"])]


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("n_step", [1, 3])
def test_windows_are_summed_under_the_new_goal_and_stop_at_it(n_step, crashes):
    batch = filled(lambda: Line(crashes=crashes), n_step=n_step, strategy="episode").replay.sample(4000)
    start, goal, end, reward, discount = columns(batch)
    assert len(start) == pytest.approx(3200, abs=100)
    assert (start // 100 == goal // 100).all()
    # The last episode is open, at its third step.
    last = np.where(start >= 900, 903, start // 100 * 100 + 5)
    steps = np.minimum(np.where(goal > start, goal, last) - start, n_step)
    met = start + steps == goal
    np.testing.assert_array_equal(end, start + steps)
    np.testing.assert_allclose(reward, -2 * (1 - 0.5 ** (steps - met)))
    np.testing.assert_allclose(discount, 0.5**steps * ~(met | (crashes & (end % 100 == 5))))


@pytest.mark.parametrize(
    ("strategy", "goals"), [("future", [803, 804, 805]), ("final", [805]), ("episode", [802, 803, 804, 805])]
)
def test_strategies_draw_evenly_from_what_the_ring_still_holds(strategy, goals):
    start, goal, *_ = columns(filled(capacity=7, strategy=strategy).replay.sample(8000))
    found, counts = np.unique(goal[start == 802], return_counts=True)
    assert found.tolist() == goals
    np.testing.assert_allclose(counts / counts.sum(), 1 / len(goals), atol=0.05)


def test_an_end_that_the_old_goal_caused_is_lifted():
    class Arrives(Line):
        def observe(self):
            return super().observe() | {"desired_goal": np.float32([100 * self.episode + 5])}

        def step(self, action):
            observation, _, ends, _, info = super().step(action)
            return observation, ends - 1.0, ends, False, info

    batch = filled(lambda: Arrives(crashes=True), strategy="episode").replay.sample(2000)
    reached = batch["next_observation"]["achieved_goal"] == batch["observation"]["desired_goal"]
    np.testing.assert_array_equal(batch["discount"], np.where(reached[:, 0], 0, 0.5))


def test_sampling_leaves_the_stored_steps_as_they_happened():
    replay = filled().replay
    replay.sample(500)
    assert (replay.get(np.arange(48))["observation"]["desired_goal"] == -7).all()


def test_the_index_follows_endless_episodes_round_the_ring():
    agent = filled(lambda: Line(length=10**6), steps=16, capacity=20, strategy="final")
    agent.replay.sample(1)
    env = Line(length=10**6)
    observation = env.reset()[0]
    for _ in range(95):
        following = env.step(0)[0]
        agent.observe(observation, 0, -1.0, following, False)
        observation = following
    start, goal, *_ = columns(agent.replay.sample(500))
    assert (set(start), set(goal)) == (set(range(75, 95)), {95})


@pytest.mark.parametrize("cls", OFF_POLICY)
@pytest.mark.slow
def test_every_off_policy_agent_resumes_exactly(cls, tmp_path):
    def make():
        return Line(action_space_for(cls))

    replay = kerasrl.HindsightReplayBuffer(50, goals=2, strategy="episode")
    agent = small(cls, replay=replay, n_step=2, normalize_observations=True)
    fit(agent, make, num_envs=2, workers=int(cls is kerasrl.DQN))
    agent.save(tmp_path / "agent.keras")
    loaded = kerasrl.load_agent(tmp_path / "agent.keras")
    assert (loaded.replay.goals, loaded.replay.strategy) == (2, "episode")
    with pytest.raises(ValueError, match="set_env"):
        fit(loaded, None, 4)
    for each in (agent, loaded):
        fit(each, make, 32)
    assert_same_weights(agent, loaded)


def test_the_normaliser_knows_the_goals_that_samples_have():
    agent = small(kerasrl.DQN, replay=kerasrl.HindsightReplayBuffer(100), normalize_observations=True)
    fit(agent, Line)
    assert np.abs(agent.encode(agent.replay.sample(200)["observation"])["desired_goal"]).max() < 4


@pytest.mark.parametrize("vector", [gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv])
def test_vector_environments(vector):
    env = vector([Line] * 2)
    start, goal, _, reward, _ = columns(filled(env).replay.sample(200))
    env.close()
    np.testing.assert_array_equal(reward, (goal == start + 1) - 1.0)


def test_info_comes_from_extras():
    class Tolls(Line):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return super().compute_reward(achieved_goal, desired_goal, info) - info["toll"]

    with pytest.raises(ValueError, match=r"extras=.'toll'"):
        filled(Tolls).replay.sample(100)
    assert set(filled(Tolls, extras={"toll": spaces.Box(0, 1, ())}).replay.sample(100)["reward"]) == {-1, 0}


def test_a_reward_that_departs_late_is_refused_and_not_stored():
    class Wears(Line):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward - 50 * (self.episode == 70), *rest

    agent = filled(Wears)
    with pytest.raises(ValueError, match=r"was -51.*extras"):
        fit(agent, Wears, 400)
    assert len(agent.replay) > 300
    assert (agent.replay.get(np.arange(len(agent.replay)))["reward"] == -1).all()


def test_steps_from_before_the_environment_was_named_are_checked_too():
    env = Line()
    options = {"observation_space": env.observation_space, "action_space": env.action_space, "warmup_steps": 99}
    agent = small(kerasrl.DQN, replay=kerasrl.HindsightReplayBuffer(10), **options)
    agent.observe(env.reset()[0], 0, -3.0, env.step(0)[0], False)
    agent.replay.set_env(env)
    with pytest.raises(ValueError, match="was -3"):
        agent.replay.sample(1)


class Priced(Line):
    def reset(self, **options):
        self.price = getattr(self, "price", 1.0)
        return super().reset(**options)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.price * reward, *rest

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.price * super().compute_reward(achieved_goal, desired_goal, info)


def test_the_copy_that_judges_goals_is_reset_and_follows_a_curriculum():
    agent = filled(Priced, capacity=16)
    dearer = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: agent.envs.set_attr("price", 2.0 + epoch))
    fit(agent, Priced, 96, epochs=2, callbacks=[dearer])
    assert set(agent.replay.sample(200)["reward"]) == {-3, 0}


def test_rounding_at_a_threshold_is_no_disagreement():
    class Edge(Line):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return (np.abs(achieved_goal - desired_goal)[..., 0] <= 8) - 1.0

    assert len(filled(Edge).replay) == 48


def test_what_breaks_the_convention_is_named():
    class Bare(Random):
        def __init__(self):
            super().__init__(Line.observation_space)

    class Endless(Line):
        compute_terminated = property()

    with pytest.raises(ValueError, match='lacks "achieved_goal" and "desired_goal"'):
        filled(Random)
    with pytest.raises(ValueError, match=r"compute_reward.*Bare has none"):
        filled(Bare)
    with pytest.raises(ValueError, match="no `compute_terminated"):
        filled(lambda: Endless(crashes=True))
    with pytest.raises(ValueError, match="was -2, and `compute_reward` gives -1"):
        filled(lambda: gymnasium.wrappers.TransformReward(Line(), lambda reward: 2 * reward))
    with pytest.raises(ValueError, match="A wrapper changes the shape or the bounds"):
        filled(lambda: gymnasium.wrappers.TransformObservation(Line(), dict, spaces.Dict(NARROW)))
    with pytest.raises(ValueError, match="strategy"):
        kerasrl.HindsightReplayBuffer().strategy = "last"


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.slow
def test_it_learns_the_value_of_a_goal_that_it_never_had_in_any_mix(prioritized, recurrent):
    class Near(Line):
        def observe(self):
            return {key: np.float32([-1 if key == "desired_goal" else self.t]) for key in self.observation_space}

    options = {"recurrent_units": 8, "sequence_length": 3, "burn_in": 2} if recurrent else {}
    options |= {
        "replay": kerasrl.HindsightReplayBuffer(2000, prioritized=prioritized),
        "target_update_period": 20,
        "hidden_units": (32, 32),
    }
    agent = small(
        kerasrl.DQN,
        keras.optimizers.Adam(keras.optimizers.schedules.PolynomialDecay(0.01, 800, 0)),
        gamma=0.5,
        n_step=1,
        batch_size=64,
        updates_per_step=1,
        **options,
    )
    fit(agent, lambda: Near(length=3), 800)
    values = [agent.value({"observation": [0], "achieved_goal": [0], "desired_goal": [goal]}) for goal in (1, 2, 3)]
    assert values == pytest.approx([0, -1, -1.5], abs=0.15)

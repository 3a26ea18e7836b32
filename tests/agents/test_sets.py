"""Sets of changing size in observations, and actions that choose one of their items."""

import itertools

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers, ops

import kerasrl
from tests.toys import Random, action_space_for, assert_same_weights, fit, recording, small

ITEM = spaces.Box(0, 100, (2,), np.float32)
OFFERS = spaces.Dict(offers=spaces.Sequence(ITEM, stack=True), hour=spaces.Box(0, 24, (1,), np.float32))
JOB = spaces.Dict(size=spaces.Box(0, 9, ()), kind=spaces.Discrete(3, start=1), grid=spaces.MultiDiscrete([[2, 3]] * 2))
MIXED = spaces.Tuple(
    [
        spaces.Dict(jobs=spaces.Sequence(JOB), piles=spaces.Sequence(JOB, stack=True)),
        spaces.Sequence(spaces.Tuple([spaces.Box(0, 255, (2, 2), np.uint8), spaces.MultiBinary(2)]), stack=True),
        spaces.Discrete(3),
    ]
)


class Offers(gymnasium.Env):
    """Earns the first number of the offer that it takes. With `masks`, offers whose second is below 30 are illegal."""

    observation_space = OFFERS

    def __init__(self, fewest=0, most=6, masks=None):
        self.fewest, self.most, self.masks, self.action_space = fewest, most, masks, spaces.Discrete(most)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour = 0
        return self.look()

    def step(self, action):
        assert self.legal[action] if len(self.offers) else action == 0
        reward, self.hour = self.offers[action, 0] if len(self.offers) else 0.0, self.hour + 1
        observation, info = self.look()
        return observation, reward, False, self.hour == 4, info

    def look(self):
        self.offers = np.float32(
            self.np_random.uniform(1, 100, (self.np_random.integers(self.fewest, self.most + 1), 2))
        )
        self.legal = self.offers[:, 1] >= (min(30, self.offers[:, 1].max(initial=0)) if self.masks else 0)
        mask = self.legal if self.masks == "items" else np.pad(self.legal, (0, self.most - len(self.legal)))
        return {"offers": self.offers, "hour": np.float32([self.hour])}, {"action_mask": mask} if self.masks else {}


def offers(*counts):
    rng = np.random.default_rng(0)
    return [{"offers": np.float32(rng.uniform(1, 100, (count, 2))), "hour": np.float32([1])} for count in counts]


def stirred(agent):
    """With every weight in play, also those that start at 0."""
    rng = np.random.default_rng(0)
    for variable in agent.trainable_variables:
        variable.assign(rng.normal(0, 0.3, variable.shape).astype(np.float32))
    return agent


def chooser(cls, **options):
    return small(cls, choose_from="offers", **options)


@pytest.fixture(scope="module")
def trained():
    agent = chooser(kerasrl.PPO, rollout_steps=256, batch_size=64, update_epochs=8, gamma=0.0)
    fit(agent, lambda: Offers(masks="items"), 3_072)
    return agent


def test_it_learns_to_take_the_best_legal_item_of_more_than_it_has_seen(trained):
    steps = trained.collect(Offers(20, 30, "actions"), 20, seed=0)
    seen = steps["observation"]["offers"]
    best = np.where(seen["mask"] & (seen["items"][..., 1] >= 30), seen["items"][..., 0], 0).max(axis=1)
    assert steps["reward"].mean() > 0.95 * best.mean()


@pytest.mark.parametrize("cls, options", [(kerasrl.A2C, {}), (kerasrl.DQN, {"dueling": True, "quantiles": 3})])
def test_reordering_the_items_reorders_the_choice_and_padding_never_counts(cls, options):
    fit(agent := chooser(cls, **options), Offers)
    stirred(agent)
    ask = agent.action_values if cls is kerasrl.DQN else agent.action_probabilities
    one, many, none = offers(5, 40, 0)
    order = [3, 0, 4, 2, 1]
    np.testing.assert_allclose(ask(one | {"offers": one["offers"][order]}), ask(one)[order], rtol=1e-4)
    padded = {"items": np.pad(one["offers"], [(0, 20), (0, 0)], constant_values=np.nan), "mask": np.arange(25) < 5}
    np.testing.assert_allclose(ask(one | {"offers": padded}), ask(one), rtol=1e-4)
    assert agent.predict([one, many, none]).tolist() == [agent.act(one), agent.act(many), 0]
    assert np.isfinite(agent.value(none))
    drawn = {agent.act(many, deterministic=False) for _ in range(100)}
    assert drawn <= set(range(40)) and max(drawn) > 6
    # An item sees the others, and the rest of the observation.
    gaps = [np.diff(np.log(each[:2]) if cls is kerasrl.A2C else each[:2]) for each in map(ask, changes_of(one))]
    assert not any(np.allclose(*pair, rtol=1e-4) for pair in itertools.combinations(gaps, 2))


def changes_of(one):
    return one, one | {"hour": np.float32([3])}, one | {"offers": one["offers"][:3]}


def test_statistics_are_shared_over_items_and_leave_out_padding():
    fit(agent := chooser(kerasrl.DQN), Offers, 128)
    seen = agent.replay.get(np.arange(128))["observation"]
    items = seen["offers"]["items"][seen["offers"]["mask"]]
    coded = ops.convert_to_numpy(agent.encode(seen)["offers"]["items"])
    np.testing.assert_allclose(coded[seen["offers"]["mask"]], (items - items.mean(0)) / items.std(0), atol=1e-3)
    assert not coded[~seen["offers"]["mask"]].any()


def test_a_box_that_a_network_takes_in_any_length_has_shared_statistics():
    rows = keras.Input((None, 2))
    actor = keras.Model(rows, layers.Dense(1)(rows)[..., 0])
    space = spaces.Box(0, np.float32([[1, 1], [10, 10], [100, 100]]))
    fit(
        agent := small(kerasrl.A2C, actor=actor, normalize_observations=True), lambda: Random(space, spaces.Discrete(3))
    )
    seen = np.random.default_rng(0).uniform(0, 100, (50, 3, 2))
    np.testing.assert_array_equal(agent.predict(seen), 2 - agent.predict(seen[:, ::-1]))


@pytest.mark.parametrize(
    "cls, options",
    [
        (kerasrl.DQN, {"rollout_steps": 64}),
        pytest.param(kerasrl.PPO, {"recurrent_units": 3}, marks=pytest.mark.long),
        pytest.param(kerasrl.SAC, {"recurrent_units": 3}, marks=pytest.mark.long),
    ],
)
def test_sets_of_any_items_may_be_anywhere_in_an_observation(cls, options):
    def make():
        return Random(MIXED, action_space_for(cls))

    logs = fit(agent := small(cls, **options), make, num_envs=2, epochs=1)
    assert np.isfinite(logs["loss"][-1])
    batch = agent.predict(seen := [MIXED.sample() for _ in range(4)])
    np.testing.assert_allclose((batch[0] if agent.is_recurrent else batch)[0], agent.act(seen[0]), atol=1e-5)


def test_the_replay_keeps_no_padding_and_gives_back_what_it_took(tmp_path):
    agent = chooser(kerasrl.DQN, observation_space=OFFERS, action_space=spaces.Discrete(6), n_step=1)
    seen = offers(3, 2000, 0, *[2] * 200)
    for observation, following in itertools.pairwise(seen):
        agent.observe(observation, 0, 1.0, following, False)
    agent.save(tmp_path / "agent.keras")
    assert (tmp_path / "agent.keras").stat().st_size < 300_000
    batch = kerasrl.load_agent(tmp_path / "agent.keras").replay.get(np.arange(5))
    for name, expected in (("observation", seen), ("next_observation", seen[1:])):
        for items, mask, one in zip(batch[name]["offers"]["items"], batch[name]["offers"]["mask"], expected):
            np.testing.assert_array_equal(items[mask], one["offers"])


def test_a_rollout_is_padded_only_as_far_as_its_own_sets_need():
    agent = recording(kerasrl.A2C, choose_from="offers")
    for sizes in ((20, 22), (1, 3)):
        fit(agent, Offers(*sizes), 16, epochs=1)
    assert [data["observation"]["offers"]["items"].shape for data in agent.seen] == [(16, 24, 2), (16, 4, 2)]


def test_more_than_max_items_is_refused_in_training_alone():
    agent = chooser(kerasrl.A2C, max_items=8)
    with pytest.raises(ValueError, match=r'9 items in observation\["offers"\].*`max_items`, which is 8'):
        fit(agent, Offers(9, 9))
    assert agent.evaluate(Offers(9, 9), 1, verbose=0)["episode_length"] == 4
    agent.max_items = 9
    fit(agent, Offers(9, 9), 16, epochs=1)


def test_callbacks_get_a_set_as_the_environment_gave_it(trained):
    class Watch(keras.callbacks.Callback):
        def on_env_step(self, step, logs):
            seen.append(logs["observation"])

    seen = []
    trained.evaluate(Offers(masks="items"), 3, callbacks=[Watch()], verbose=0)
    assert all(map(OFFERS.contains, seen))
    assert len({len(each["offers"]) for each in seen}) > 1


def test_chance_and_rules_choose_among_the_items_beside_an_agent():
    agent = chooser(kerasrl.A2C, observation_space=OFFERS, action_space=spaces.Discrete(6))
    policies = {"chance": "random", "rule": lambda seen: seen["offers"][:, 0].argmax(), "agent": agent}
    assert kerasrl.compare(policies, lambda: Offers(1), episodes=30)["rule"]["gain_low"] > 0


def test_it_imitates_a_rule_from_lists_of_sets():
    seen = offers(*[1, 2, 5, 9] * 50)
    steps = {"observation": {key: [each[key] for each in seen] for key in ("offers", "hour")}}
    steps |= {"action": [each["offers"][:, 1].argmin() for each in seen], "reward": [0] * 200, "terminated": [1] * 200}
    agent = chooser(kerasrl.PPO)
    agent.imitate(kerasrl.Dataset(steps, observation_space=OFFERS), 30, learning_rate=0.02, verbose=0)
    assert np.mean(agent.predict(seen) == steps["action"]) > 0.9


def own_networks(uses_mask=True):
    items, mask = keras.Input((None, 2), name="offers"), keras.Input((None,), dtype="bool", name="offers_mask")
    attended = layers.MultiHeadAttention(2, 4)(items, items, attention_mask=mask[:, None, :])
    pooled = layers.GlobalAveragePooling1D()(items, mask=mask if uses_mask else None)
    critic = keras.Model([items, mask] if uses_mask else items, layers.Dense(1)(pooled))
    return {"actor": keras.Model([items, mask], layers.Dense(1)(attended)), "critic": critic}


def test_your_own_networks_get_the_items_and_their_mask(tmp_path):
    logs = fit(agent := chooser(kerasrl.A2C, normalize_observations=True, **own_networks()), lambda: Offers(1))
    assert np.isfinite(logs["loss"][-1])
    agent.save(tmp_path / "agent.keras")
    assert_same_weights(agent, loaded := kerasrl.load_agent(tmp_path / "agent.keras"))
    assert loaded.predict(seen := offers(3, 50)).tolist() == list(map(agent.act, seen))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: chooser(kerasrl.A2C, **own_networks(uses_mask=False)), "another result when a set is padded"),
        (lambda: small(kerasrl.PPO, choose_from="hour"), r"names no `spaces.Sequence`.*\['offers'\]"),
        (lambda: chooser(kerasrl.DQN, recurrent_units=3), "cannot combine"),
        (lambda: chooser(kerasrl.PPO, action_space=ITEM), "needs a Discrete"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        fit(make(), Offers)


def test_bad_sets_and_masks_are_refused(trained):
    (one,) = offers(3)
    for observation, mask, message in [
        (one, None, "trained with action masks"),
        (one, [1, 1], "2 flags for 3 items"),
        (one, [0, 0, 0, 1], "no legal item"),
        (one | {"offers": np.ones((3, 5))}, [1, 1, 1], r'observation\["offers"\] with shape \(3, 5\)'),
        (one | {"offers": [[1, np.nan]]}, [1], r'NaN in observation\["offers"\]\[0, 1\]'),
        (one | {"offers": 3.0}, [1], "no list of items"),
    ]:
        with pytest.raises(ValueError, match=message):
            trained.act(observation, action_mask=mask)
    with pytest.raises(ValueError, match="`max_items` applies to"):
        fit(small(kerasrl.A2C, max_items=3), Random)


def runner(path, format, signature="serving_default"):
    if format == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        return lambda **inputs: dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs)))
    if format == "litert":
        return pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(path)).get_signature_runner()
    import tensorflow as tf

    return tf.saved_model.load(path).signatures[signature]


def as_inputs(seen, masks):
    slots = max(map(len, masks))

    def padded(rows):
        return np.stack([np.pad(row, [(0, slots - len(row))] + [(0, 0)] * (row.ndim - 1)) for row in rows])

    inputs = {"observation_hour": np.stack([each["hour"] for each in seen]), "action_mask": padded(masks)}
    inputs["observation_offers"] = padded([each["offers"] for each in seen])
    return inputs | {"observation_offers_mask": padded([np.ones(len(mask), bool) for mask in masks])}


ON_TENSORFLOW = [
    pytest.param(format, marks=[pytest.mark.tensorflow, pytest.mark.long]) for format in ("litert", "onnx")
]


@pytest.mark.parametrize("format", ["tf_saved_model", *ON_TENSORFLOW])
def test_an_export_takes_any_number_of_items(trained, format, tmp_path):
    trained.export(tmp_path / "policy", format, outputs=["action", "value", "probabilities"])
    run = runner(tmp_path / "policy", format)
    for counts in ((1,), (300,), (0,), (2, 0, 17)):
        seen, masks = offers(*counts), [np.arange(count) % 3 < 2 for count in counts]
        served = run(**as_inputs(seen, masks))
        np.testing.assert_array_equal(served["action"], trained.predict(seen, action_mask=masks))
        np.testing.assert_allclose(served["value"][0], trained.value(seen[0], action_mask=masks[0]), atol=1e-2)
    chances = trained.action_probabilities(seen[-1], action_mask=masks[-1])
    np.testing.assert_allclose(served["probabilities"][-1], chances, atol=1e-4)
    with pytest.raises(Exception, match=r"no legal item|out of (data )?bounds"):
        run(**as_inputs(offers(2), [np.zeros(2, bool)]))


@pytest.mark.long
def test_an_export_explores_among_the_legal_items(trained, tmp_path):

    inputs = as_inputs(offers(4, 9) * 100, [np.arange(4) > 0, np.ones(9, bool)] * 100)
    trained.export(tmp_path / "sampling")
    assert set(runner(tmp_path / "sampling", "tf_saved_model", "sample")(**inputs)["action"].numpy()[::2]) <= {1, 2, 3}
    trained.export(tmp_path / "exploring", explore=1.0)
    served = runner(tmp_path / "exploring", "tf_saved_model")(**inputs)
    assert set(served["action"].numpy()[::2]) == {1, 2, 3}
    np.testing.assert_allclose(served["propensity"][:2], [1 / 3, 1 / 9], rtol=1e-5)

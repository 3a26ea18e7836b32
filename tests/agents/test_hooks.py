"""The hooks of a new algorithm, each with a known answer."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers, ops

import kerasrl
from tests.toys import ON_POLICY, VECTOR, Counter, Random, Steady, assert_same_weights, fit, recording, small

IMAGE = spaces.Box(0, 255, (12, 12, 3), np.uint8)
NESTED = spaces.Dict({"image": IMAGE, "kind": spaces.Discrete(3), "vector": VECTOR})


@pytest.mark.parametrize("cls", ON_POLICY)
def test_a_bonus_counts_as_a_reward_does(cls):
    class Generous(cls):
        def prepare_rollout(self, data):
            return super().prepare_rollout({**data, "reward": data["reward"] + 2})

    generous, plain = small(Generous, "sgd"), small(cls, "sgd", normalize_rewards=False)
    fit(generous, lambda: Steady(reward=1.0), 32, num_envs=2)
    fit(plain, lambda: Steady(reward=3.0), 32, num_envs=2)
    assert_same_weights(generous, plain)


@pytest.mark.parametrize(
    ("cls", "options"), [(kerasrl.PPO, {}), (kerasrl.PPO, {"recurrent_units": 2}), (kerasrl.IMPALA, {})]
)
def test_added_keys_reach_train_step_in_step_with_the_rest(cls, options):
    class Marking(cls):
        def prepare_rollout(self, data):
            assert tuple(data["reward"].shape) == ((4, 4) if cls is kerasrl.IMPALA else (2, 8))
            pair = {"from": data["observation"], "to": data["next_observation"]}
            now = self.policy_and_value(data)[0].log_prob(data["action"])
            return {**super().prepare_rollout(data), "pair": pair, "end": data["episode_end"], "now": now, "one": 1.0}

    agent = recording(Marking, **options)
    fit(agent, Counter, 32, num_envs=2)
    assert agent.seen
    for data in agent.seen:
        np.testing.assert_array_equal(data["pair"]["from"], data["observation"])
        np.testing.assert_array_equal(data["pair"]["to"], data["observation"] + [0, 1])
        np.testing.assert_array_equal(data["end"], data["observation"][..., 1] == 2)
        np.testing.assert_array_equal(data["one"], data["weight"])
        np.testing.assert_allclose(data["now"], data["log_prob"], atol=1e-5)
        assert ("advantage" in data) == (cls is not kerasrl.IMPALA)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: None, "to return `data`"),
        (lambda data: {**data, "mine": data["reward"][0]}, r'data\["mine"\].*\[batch, time\]'),
    ],
)
def test_a_wrong_result_of_prepare_rollout_is_named(change, message):
    class Wrong(kerasrl.A2C):
        def prepare_rollout(self, data):
            return change(data)

    with pytest.raises((TypeError, ValueError), match=message):
        fit(small(Wrong), Random)


@keras.saving.register_keras_serializable("tests")
class Pulled(kerasrl.PPO):
    """Each rollout adds 1 to `rollouts` and `pull` to `price`. Each update adds `pull` to `drift`."""

    def __init__(self, *, pull=1.0, **kwargs):
        super().__init__(**kwargs)
        self.pull = pull

    def build_networks(self):
        super().build_networks()
        self.rollouts = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.price, self.drift = (self.add_weight(shape=(), initializer="zeros") for _ in range(2))

    @property
    def policy_variables(self):
        return [*super().policy_variables, self.drift]

    def default_optimizers(self):
        return {
            "optimizer": (keras.optimizers.SGD(1.0), self.policy_variables),
            "price_optimizer": (keras.optimizers.SGD(1.0), [self.price]),
        }

    def prepare_rollout(self, data):
        self.rollouts.assign_add(1.0)
        self.minimize(self.price_optimizer, [self.price], lambda: -self.pull * self.price)
        noise = keras.random.uniform((), seed=self.seed_generator)
        return {**super().prepare_rollout(data), "price": self.price, "noise": noise, "steps": self.steps}

    def compute_losses(self, data):
        loss, logs = super().compute_losses(data)
        mine = {name: ops.mean(data[name]) for name in ("price", "noise")} | {"seen": ops.mean(data["steps"])}
        return 0.01 * loss - self.pull * self.drift, logs | mine


@pytest.mark.parametrize("jit", [False, True])
def test_variables_change_once_a_rollout_and_are_saved(jit, tmp_path):
    agent = small(Pulled, compile_with={"jit_compile": jit})
    history = fit(agent, Random, 32)
    assert (history["price"], history["seen"]) == ([1, 2], [16, 32])
    assert len(set(history["noise"])) == 2 and "approx_kl" in history
    assert [float(v.numpy()) for v in (agent.rollouts, agent.price, agent.drift)] == [2, 2, 8]
    if not jit:
        agent.pull = 10.0
        agent.save(tmp_path / "agent.keras")
        for ours in (agent, keras.saving.load_model(tmp_path / "agent.keras")):
            fit(ours, Random, 32)
            assert [float(v.numpy()) for v in (ours.rollouts, ours.price, ours.drift)] == [4, 22, 88]


def test_encode_gives_what_train_step_gets():
    space = spaces.Dict({"image": IMAGE, "kind": spaces.Discrete(3, start=1), "vector": VECTOR})

    class Both(kerasrl.DQN):
        def sample_batch(self):
            batch = super().sample_batch()
            return {**batch, "raw": batch["observation"]}

        def prepare_batch(self, data):
            return {**data, "coded": self.encode(data["raw"])}

    agent = recording(Both, normalize_observations=True)
    fit(agent, Random(space), 32)
    assert agent.seen
    for name in space:
        np.testing.assert_allclose(agent.seen[-1]["coded"][name], agent.seen[-1]["observation"][name], atol=1e-6)
    raw = agent.replay.get(np.arange(6))["observation"]
    flat, stacked = agent.encode(raw), agent.encode({k: v.reshape(2, 3, *v.shape[1:]) for k, v in raw.items()})
    for name in space:
        np.testing.assert_array_equal(np.reshape(stacked[name], flat[name].shape), flat[name])
    one = {name: value[0] for name, value in raw.items()}
    np.testing.assert_allclose(agent.network(flat)[0], agent.action_values(one), atol=1e-5)


@pytest.mark.parametrize(("scale", "expected"), [("auto", 1), (True, 1), (False, 255)])
def test_scale_images(scale, expected):
    network = keras.Sequential([keras.Input(IMAGE.shape), layers.Flatten(), layers.Dense(2)])
    agent = kerasrl.DQN(network=network, scale_images=scale, observation_space=IMAGE, action_space=spaces.Discrete(2))
    np.testing.assert_allclose(agent.encode(np.full((1, *IMAGE.shape), 255)), expected, rtol=1e-6)


@keras.saving.register_keras_serializable("tests")
class Sidekick(kerasrl.DQN):
    """Trains only a network with an encoder of its own."""

    def build_networks(self):
        self.own = self.make_network(1, share_encoder=False, name="own")
        super().build_networks()
        self.shared, self.other = self.make_network(1), self.make_network(1, share_encoder=False)
        self.target_own = self.add_target(self.own)

    def default_optimizers(self):
        return {"optimizer": (keras.optimizers.SGD(0.01), self.own.trainable_variables)}

    def train_step(self, data):
        def loss():
            return ops.mean(ops.square(self.call_network(self.own, data["observation"], training=True) - 1))

        result = self.minimize(self.optimizer, self.own.trainable_variables, loss)
        self.update_targets()
        return {"loss": result}


def named_encoder():
    inputs = {"vector": keras.Input((3,), name="vector"), "kind": keras.Input((3,), name="kind")}
    x = layers.Concatenate()([layers.Dense(4, activation="tanh")(inputs["vector"]), inputs["kind"]])
    return keras.Model(inputs, layers.BatchNormalization()(x))


@pytest.mark.parametrize(
    ("space", "encoder"),
    [
        (NESTED, lambda: None),
        (VECTOR, lambda: keras.Sequential([layers.Dense(4, activation="tanh")])),
        (spaces.Dict({name: NESTED[name] for name in ("kind", "vector")}), named_encoder),
    ],
    ids=["default CNN", "sequential", "named inputs"],
)
def test_a_network_with_an_encoder_of_its_own(space, encoder, tmp_path):
    known = {"observation_space": space, "action_space": spaces.Discrete(2)}
    agent = small(Sidekick, encoder=encoder(), target_update_period=1, **known)
    encoders, own, other = ({id(v) for v in model.weights} for model in (agent.encoder, agent.own, agent.other))
    assert encoders < {id(v) for v in agent.shared.weights} and not (encoders & own or own & other)
    assert agent.own.count_params() == agent.shared.count_params()
    policy, before = agent.network.get_weights(), agent.own.get_weights()
    fit(agent, Random(space), 32)
    assert all(map(np.array_equal, policy, agent.network.get_weights()))
    assert not any(map(np.array_equal, before, agent.own.get_weights()))
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    observation = agent.encode(agent.replay.get(np.arange(4))["observation"])
    for network in (loaded.own, loaded.target_own, agent.target_own):
        np.testing.assert_allclose(network(observation), agent.own(observation), atol=1e-6)

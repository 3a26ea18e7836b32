"""How agents read their users' networks, and how files keep those readings."""

import json
import warnings

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers, ops

import kerasrl
from tests.saving import test_released_features as released
from tests.toys import AGENTS, CONTINUOUS, ON_POLICY, VECTOR, Random, action_space_for, fit, random_for, small

IMAGE, BOX, X = released.IMAGE, spaces.Box(-2, 2, (1,), np.float32), np.ones(3, np.float32)
MISREAD = [name for name in released.CASES if name.startswith("misread")]
pytestmark = pytest.mark.filterwarnings("error::UserWarning:kerasrl")


def constant(values, *rest):
    """A network that gives these values for `X`, with no bias, and then applies the `rest`."""
    first = layers.Dense(len(values), use_bias=False)
    model = keras.Sequential([keras.Input((3,)), first, *rest])
    first.kernel.assign(np.tile(np.float32(values) / 3, (3, 1)))
    return model


@pytest.mark.parametrize("cls", [kerasrl.DDPG, kerasrl.TD3, *ON_POLICY])
@pytest.mark.parametrize(("activation", "action"), [("tanh", 2 * np.tanh(1)), ("sigmoid", 2 * np.tanh(0.5))])
def test_a_bounded_actor_spans_the_box(cls, activation, action):
    actor = constant([1], layers.Activation(activation), layers.Rescaling(5.0))
    agent = cls(actor=actor, hidden_units=(4,), observation_space=VECTOR, action_space=BOX)
    assert agent.act(X) == pytest.approx([action], 1e-5)


@pytest.mark.parametrize("cls", ON_POLICY)
@pytest.mark.parametrize("end", ["softmax", "log_softmax", "linear"])
def test_probabilities_and_logits_give_one_policy(cls, end):
    actor = constant(np.log([1, 3]), layers.Activation(end))
    agent = cls(actor=actor, hidden_units=(4,), observation_space=VECTOR, action_space=spaces.Discrete(2))
    assert agent.action_probabilities(X) == pytest.approx([0.25, 0.75], 1e-5)


@pytest.mark.parametrize("end", ["tanh", "relu"])
@pytest.mark.parametrize(
    ("cls", "role", "width"),
    [(kerasrl.DQN, "network", 2), (kerasrl.SAC, "actor", 2), (kerasrl.PPO, "critic", 1), (kerasrl.A2C, "actor", 2)],
)
def test_a_head_that_must_be_free_is_not_trained_if_it_is_not(cls, role, width, end):
    agent = small(cls, **{role: constant([1] * width, layers.Activation(end))})
    with pytest.raises(ValueError, match=f"`{role}` should give"):
        fit(agent, random_for(cls))
    assert agent.steps == 0


def as_format_2(agent):
    config = agent.get_config()
    readings = {key: config["readings"][key] for key in ("codings", "ranges", "trainable", "from_format_1")}
    loaded = type(agent).from_config(config | {"readings": readings, "format_version": 2})
    loaded.set_weights(agent.get_weights())
    return loaded


@pytest.mark.parametrize(("end", "stddev"), [("softplus", 0.04859), ("sigmoid", 0.04743), ("exponential", 0.04979)])
def test_a_positive_second_output_is_sacs_deviation_except_in_older_files(end, stddev):
    x = keras.Input((3,))
    mean = layers.Dense(1, kernel_initializer="zeros")(x)
    spread = layers.Dense(1, end, kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(-3))(x)
    agent = kerasrl.SAC(
        actor=keras.Model(x, [mean, spread]), hidden_units=(4,), observation_space=VECTOR, action_space=BOX
    )
    for reader, expected in ((agent, stddev), (as_format_2(agent), np.exp(stddev))):
        drawn = reader.policy(ops.zeros((1, 3))).sample(ops.ones((1, 1)))
        np.testing.assert_allclose(drawn, [[np.tanh(expected)]], rtol=1e-3)


class Scale(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer=keras.initializers.Constant(3))

    def call(self, x):
        return x * self.scale


def test_a_tanh_times_a_trainable_scale_is_squashed_once_and_held_in_its_range():
    actor = constant([1], layers.Activation("tanh"), scale := Scale())
    agent = kerasrl.TD3(actor=actor, hidden_units=(4,), observation_space=VECTOR, action_space=BOX)
    assert agent.act(X) == pytest.approx([2 * np.tanh(1)], 1e-5)
    scale.scale.assign([30.0])
    np.testing.assert_allclose(agent.action_by(actor, ops.ones((1, 3))), [[3]])


def test_an_agent_does_not_train_on_a_guess():
    def make(**options):
        network = brightest(layers.Rescaling(0.5))
        return small(kerasrl.DQN, network=network, observation_space=IMAGE, action_space=spaces.Discrete(2), **options)

    with pytest.warns(UserWarning, match="Assumed"), pytest.raises(ValueError, match="scale_images=False"):
        fit(make(), Random(IMAGE))
    fit(agent := make(scale_images=False), Random(IMAGE), 32, epochs=1)
    assert agent.updates == 4


def brightest(*first):
    image = keras.Input(IMAGE.shape)
    x = keras.Sequential([layers.Resizing(4, 4), *first, layers.GlobalMaxPooling2D()])(image)
    return keras.Model(image, layers.Dense(2, kernel_initializer=keras.initializers.Constant(1 / 3))(x))


@pytest.mark.parametrize("name", ["a.keras", "a.weights.h5"])
@pytest.mark.parametrize(
    ("rescales", "scale_images", "white"), [(1, "auto", 1), (0, "auto", 1), (0, False, 255), (1, True, 1 / 255)]
)
def test_pixels_are_scaled_once_or_as_asked_and_files_remember(rescales, scale_images, white, name, tmp_path):
    def make(**options):
        return kerasrl.DQN(network=brightest(*[layers.Rescaling(1 / 255)] * rescales), **options)

    agent = make(scale_images=scale_images, observation_space=IMAGE, action_space=spaces.Discrete(2))
    if name == "a.keras":
        agent.save(tmp_path / name)
        loaded = keras.saving.load_model(tmp_path / name)
    else:
        agent.save_weights(tmp_path / name)
        (loaded := make()).load_weights(tmp_path / name)
    assert [agent.value(IMAGE.high), loaded.value(IMAGE.high)] == pytest.approx([white] * 2, 1e-4)


@pytest.mark.parametrize("cls", AGENTS)
def test_an_encoder_that_scales_late_gets_raw_pixels(cls):
    encoder = brightest(layers.Rescaling(1 / 255))
    agent = cls(encoder=encoder, hidden_units=(4,), observation_space=IMAGE, action_space=action_space_for(cls))
    assert float(ops.max(agent.encode(IMAGE.high[None]))) == 255


def opened(name, path, how):
    if how == "load_model":
        return keras.saving.load_model(path)
    cls, options, both, _ = released.CASES[name]
    known = dict(zip(["observation_space", "action_space"], both)) if how == "built" else {}
    agent = small(cls, **options(), **known)
    agent.load_weights(path)
    return agent


@pytest.mark.parametrize("how", ["load_model", "unbuilt", "built"])
@pytest.mark.parametrize("name", MISREAD)
@pytest.mark.slow
def test_a_misread_file_acts_as_trained_and_warns_also_once_saved_anew(name, how, tmp_path):
    expected = json.loads((released.FOLDER / "expected.json").read_text())[name]
    path = released.FOLDER / f"{name}.keras"
    for _ in range(2):
        with pytest.warns(UserWarning, match="misread a network"):
            agent = opened(name, path, how)
        if how == "load_model":
            agent.save(path := tmp_path / "again.keras")
        else:
            agent.save_weights(path := tmp_path / "again.weights.h5")
        found = released.describe(agent, name)
        for key in {"values", "actions", "probabilities"} & found.keys():
            assert found[key] == pytest.approx(expected[key], 1e-4, 1e-5)


@pytest.mark.parametrize("how", ["load_model", "built"])
@pytest.mark.parametrize("name", ["actor_and_critic", "shared_trunk", "rescaled_image", "nested"])
def test_a_file_that_was_read_rightly_gives_no_warning(name, how):
    opened(name, released.FOLDER / f"{name}.keras", how)


def test_a_load_that_fails_leaves_the_agents_own_readings():
    cls, options, (observations, actions), _ = released.CASES["misread_tanh"]
    agent = small(cls, "sgd", observation_space=observations, action_space=actions, **options())
    before = agent.act(X)
    with warnings.catch_warnings(), pytest.raises(ValueError, match="optimizers"):
        warnings.simplefilter("ignore")
        agent.load_weights(released.FOLDER / "misread_tanh.keras")
    assert agent.act(X).tolist() == before.tolist()


@pytest.mark.parametrize("cls", [kerasrl.TD3, kerasrl.PPO])
@pytest.mark.parametrize("layer", [layers.LeakyReLU, layers.PReLU])
@pytest.mark.slow
def test_a_layer_as_the_activation_trains_and_is_saved(cls, layer, tmp_path):
    agent = small(cls, activation=layer(), hidden_units=(4, 4))
    fit(agent, random_for(cls), 32, epochs=1)
    agent.save(tmp_path / "a.keras")
    assert keras.saving.load_model(tmp_path / "a.keras").value(X) == agent.value(X)


class Noisy(keras.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        return x + keras.random.normal((x.shape[-1],), seed=self.seeds)


@pytest.mark.filterwarnings("ignore")
def test_a_noise_layer_draws_anew_in_each_call_before_and_after_training():
    agent = small(kerasrl.DQN, network=constant([0, 0], Noisy()), epsilon=0.0)
    for _ in range(2):
        fit(agent, random_for(kerasrl.DQN), 32, epochs=1)
        assert len({agent.value(X) for _ in range(5)}) == 5


@keras.saving.register_keras_serializable("readings")
class ActionFirst(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = layers.Dense(1)

    def call(self, action, state):
        assert (action.shape[1], state.shape[1]) == (1, 3)
        return self.head(ops.concatenate([state, action], axis=1))


@pytest.mark.parametrize("cls", CONTINUOUS)
@pytest.mark.slow
def test_a_critic_with_two_arguments_trains_and_is_saved(cls, tmp_path):
    agent = small(cls, critic=ActionFirst(), hidden_units=(4,))
    assert np.isfinite(fit(agent, random_for(cls), 32, epochs=1)["critic_loss"]).all()
    agent.save(tmp_path / "a.keras")
    assert keras.saving.load_model(tmp_path / "a.keras").value(X) == agent.value(X)

"""An edit to a built agent reaches all that depends on it and survives saving, or is refused."""

import warnings

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers, ops
from keras.callbacks import LambdaCallback
from keras.optimizers import SGD, Adam

import kerasrl
from tests.toys import AGENTS, OFF_POLICY, RAW, VECTOR, action_space_for, fit, random_for, small

X = np.full(3, 0.5, np.float32)
FILES = ["a.keras", "a.weights.h5"]


def built(cls, optimizer=None, **options):
    return small(cls, optimizer, observation_space=VECTOR, action_space=action_space_for(cls), **RAW | options)


def train(agent, steps=32, **options):
    return fit(agent, random_for(type(agent)), steps, **{"epochs": 1, "num_envs": 1, **options})


def own_loop(agent, steps=20):
    for _ in range(steps):
        agent.observe(X, agent.act(X, deterministic=False), 1.0, X, True)
        agent.update()


def reloaded(agent, path, make):
    if path.name.endswith(".keras"):
        agent.save(path)
        return keras.saving.load_model(path)
    agent.save_weights(path)
    (other := make()).load_weights(path)
    return other


def moved(model, before):
    return [not np.array_equal(new, old) for new, old in zip(model.get_weights(), before, strict=True)]


def shift(model):
    model.set_weights([weight + 0.25 for weight in model.get_weights()])


def still_targets(cls):
    """Neither its networks nor its targets move in training."""
    return built(cls, SGD(0.0), target_update_period=10**6)


def traces_of(agent):
    """A list that grows whenever `train_step` is traced."""
    traces, step = [], agent.train_step
    agent.train_step = lambda data: traces.append(1) or step(data)
    return traces


@pytest.mark.parametrize("cls", OFF_POLICY)
def test_weights_given_to_a_network_reach_its_copies(cls):
    agent = still_targets(cls)
    networks = [agent.network] if cls is kerasrl.DQN else [agent.actor, agent.critic]
    for go_on in (train, own_loop):
        for network in networks:
            shift(network)
        go_on(agent)
        for twin in agent._learner.targets.twins:
            # With a little noise, since equal twins would stay so.
            for ours, theirs in twin.link.followed:
                np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=0.1)
        for target in agent._learner.targets.targets:
            assert not any(moved(target, [source.numpy() for _, source in target.link.followed]))


def test_an_edit_that_keeps_the_sum_of_the_weights_is_noticed():
    agent = still_targets(kerasrl.DQN)
    agent.network.layers[-1].bias.assign([1.0, -1.0])
    own_loop(agent)
    assert agent.target_network.get_weights()[-1].tolist() == [1, -1]


def test_a_twin_keeps_weights_that_it_was_given_and_otherwise_comes_near_the_critic():
    agent = still_targets(kerasrl.TD3)
    shift(agent.critic)
    shift(agent.twin_critic)
    twin = agent.twin_critic.get_weights()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        own_loop(agent)
    assert not any(moved(agent.twin_critic, twin) + moved(agent._target_critics[1], twin))
    shift(agent.critic)
    own_loop(agent, 4)
    for ours, theirs in zip(agent.twin_critic.get_weights(), agent.critic.get_weights()):
        np.testing.assert_allclose(ours, theirs, rtol=0.1)
        assert not np.array_equal(ours, theirs)


@pytest.mark.parametrize("name", FILES)
def test_an_edit_reaches_the_target_across_a_save(name, tmp_path):
    agent = still_targets(kerasrl.DQN)
    shift(agent.network)
    loaded = reloaded(agent, tmp_path / name, lambda: still_targets(kerasrl.DQN))
    own_loop(loaded)
    assert not any(moved(loaded.target_network, agent.network.get_weights()))


@pytest.mark.parametrize("cls", [kerasrl.DQN, kerasrl.SAC])
def test_restoring_the_whole_agent_is_no_edit(cls, tmp_path):
    agent = built(cls, target_update_period=10**6)
    start = agent.get_weights()
    own_loop(agent)
    trained = agent.get_weights()
    restored = [reloaded(agent, tmp_path / name, lambda: built(cls)) for name in FILES]
    restored += [built(cls) for _ in range(4)]
    restored[2].load_weights(tmp_path / FILES[1], training_state=False)
    restored[3].set_weights(trained)
    keras.saving.load_weights(restored[4], str(tmp_path / FILES[1]))
    restored[5].load_weights(tmp_path / FILES[0])
    for other in restored:
        with other._learner.training():
            assert not any(moved(other, trained))
    agent.set_weights(start)
    with agent._learner.training():
        assert not any(moved(agent, start))


def test_updates_from_a_callback_are_no_edit():
    agent = built(kerasrl.DQN, target_update_period=10**6)
    target = agent.target_network.get_weights()
    train(agent, 64, callbacks=[LambdaCallback(on_train_batch_end=lambda *_: own_loop(agent, 4))])
    assert not any(moved(agent.target_network, target))


def test_weights_from_an_epochs_callback_reach_the_target():
    agent = still_targets(kerasrl.DQN)
    train(agent, epochs=2, callbacks=[LambdaCallback(on_epoch_begin=lambda *_: shift(agent.network))])
    assert not any(moved(agent.target_network, agent.network.get_weights()))


@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.slow
def test_freezing_and_thawing_need_no_compile(cls):
    agent = built(cls)
    network = agent.network if cls is kerasrl.DQN else agent.actor
    first = next(layer for layer in network.layers if layer.weights)
    first.trainable = False
    before, seen = network.get_weights(), []

    def thaw(epoch, logs):
        seen.append(moved(network, before))
        first.trainable = True

    train(agent, 64, epochs=2, callbacks=[LambdaCallback(on_epoch_end=thaw)])
    assert seen == [[False, False] + [True] * (len(before) - 2), [True] * len(before)]


@pytest.mark.parametrize("cls", [kerasrl.SAC, kerasrl.PPO])
def test_a_frozen_agent_stands_still_and_a_thawed_critic_takes_its_twin_along(cls):
    agent = built(cls)
    agent.trainable = False
    agent.critic.trainable = True
    models = [agent.actor, agent.critic, *agent._learner.targets.twins]
    before = [[weight.numpy() for weight in model.weights] for model in models]
    own_loop(agent)
    assert [set(moved(model, old)) for model, old in zip(models, before)] == [{False}] + [{True}] * (len(models) - 1)
    agent.trainable = False
    before = [model.get_weights() for model in models]
    own_loop(agent)
    assert not any(flag for model, old in zip(models, before) for flag in moved(model, old))


def critic(frozen):
    inputs = [keras.Input((3,), name="observation"), keras.Input((1,), name="action")]
    first = layers.Dense(4, name="first")
    model = keras.Model(inputs, layers.Dense(1)(layers.Dense(4)(first(layers.Concatenate()(inputs)))))
    first.trainable = not frozen
    return model


@pytest.mark.filterwarnings("ignore:The saved agent had other layers frozen")
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("frozen", [False, True])
def test_freezing_that_changed_after_the_build_survives_a_file(frozen, name, tmp_path):
    agent = built(kerasrl.TD3, critic=critic(frozen), hidden_units=(4,))
    agent.critic.get_layer("first").trainable = frozen
    loaded = reloaded(agent, tmp_path / name, lambda: small(kerasrl.TD3, critic=critic(not frozen), hidden_units=(4,)))
    assert not any(moved(loaded, agent.get_weights()))
    assert [weight.trainable for weight in loaded.weights] == [weight.trainable for weight in agent.weights]
    assert len(loaded.twin_critic.trainable_variables) == (6 if frozen else 4)
    assert len(loaded.critic_optimizer.variables) == len(agent.critic_optimizer.variables)


def test_twins_that_were_built_in_another_order_are_not_mixed_up(tmp_path):
    built(kerasrl.TD3, critic=critic(False), hidden_units=(4,)).save_weights(path := tmp_path / FILES[1])
    with pytest.raises(ValueError, match="other layers of `critic` frozen"):
        built(kerasrl.TD3, critic=critic(True), hidden_units=(4,)).load_weights(path, training_state=False)


@pytest.mark.parametrize("cls", [kerasrl.SAC, kerasrl.A2C])
@pytest.mark.parametrize("make", [small, built])
def test_an_assigned_optimizer_trains_its_part_and_is_saved(make, cls, tmp_path):
    agent = make(cls, **RAW)
    agent.actor_optimizer = SGD(0.0)
    agent.evaluate(random_for(cls), 1, verbose=0)
    actor, critic = agent.actor.get_weights(), agent.critic.get_weights()
    own_loop(agent)
    assert not any(moved(agent.actor, actor)) and all(moved(agent.critic, critic))
    assert isinstance(reloaded(agent, tmp_path / "a.keras", None).actor_optimizer, SGD)


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("learning_rate", 0.1, "optimizer.learning_rate"),
        ("loss", "mse", "compile"),
        ("actor", keras.Sequential(), "set_weights"),
        ("twin_critic", None, "set_weights"),
        ("hidden_units", (3,), "new agent"),
        ("log_entropy_weight", 0.0, "assign"),
        ("sample_batch", lambda: None, "subclass"),
    ],
)
def test_an_assignment_that_cannot_work_names_the_way(name, value, advice):
    with pytest.raises((AttributeError, ValueError), match=advice):
        setattr(built(kerasrl.SAC), name, value)


def test_an_optimizer_that_the_agent_has_no_use_for_is_refused():
    agent = built(kerasrl.DQN)
    with pytest.raises(ValueError, match="optimizers are"):
        agent.actor_optimizer = SGD()
    agent.optimizer = SGD()
    assert isinstance(agent.optimizer, SGD)


@keras.saving.register_keras_serializable("edits")
class Logging(kerasrl.DQN):
    factor = 1.0

    def __init__(self, *, bonus=1.0, **kwargs):
        super().__init__(**kwargs)
        self.bonus, self.pair, self._hidden = bonus, [0.0, 0.0], 0.0

    def train_step(self, data):
        total = self.factor * self.bonus + sum(self.pair) + self._hidden
        return {**super().train_step(data), "total": ops.convert_to_tensor(total)}


def test_a_subclasses_own_attributes_reach_compiled_code_and_files(tmp_path):
    agent = built(Logging)
    assert train(agent)["total"] == [1]
    agent.factor, agent.bonus, agent.pair, agent.gamma = 2.0, 3.0, [1.0, 2.0], 0.5
    assert train(agent)["total"] == [9]
    for name in FILES:
        loaded = reloaded(agent, tmp_path / name, lambda: small(Logging))
        assert (loaded.factor, loaded.bonus, list(loaded.pair), loaded.gamma) == (2, 3, [1, 2], 0.5)
    agent._hidden = 1.0
    assert train(agent)["total"] == [10]


def test_only_a_real_change_compiles_again(tmp_path):
    agent = built(Logging)
    traces = traces_of(agent)
    train(agent)
    count = len(traces)
    agent.save_weights(tmp_path / FILES[1])
    agent.load_weights(tmp_path / FILES[1])
    agent.epsilon, agent.optimizer.learning_rate, agent.note = 0.5, 0.01, "unread"
    agent.gamma, agent.bonus, agent.run_eagerly, agent.jit_compile, agent.trainable = 0.99, 1.0, False, False, True
    shift(agent.network)
    agent(X[None])
    train(agent)
    assert len(traces) == count
    agent.jit_compile = True
    own_loop(agent, 4)
    agent.run_eagerly = True
    count, updates = len(traces), agent.updates
    train(agent, 16)
    assert len(traces) - count == agent.updates - updates == 4


def test_asking_for_xla_is_not_taken_for_auto():
    agent = built(kerasrl.DQN, compile_with={"jit_compile": "auto"})
    agent.compile(jit_compile=True)
    assert agent.get_compile_config()["jit_compile"] is True


def test_an_optimizers_number_takes_effect():
    agent = built(kerasrl.A2C, Adam(0.1))
    own_loop(agent, 16)
    agent.optimizer.epsilon, before = 1e30, agent.get_weights()
    own_loop(agent, 16)
    for new, old in zip(agent.get_weights(), before):
        np.testing.assert_allclose(new, old, atol=1e-12)


class Scale(keras.Layer):
    def __init__(self):
        super().__init__()
        self.factor, self.negates = 1.0, False

    def call(self, x):
        return x * (-self.factor if self.negates else self.factor)


def test_a_layers_number_or_flag_reaches_acting_at_once():
    network = keras.Sequential([keras.Input((3,)), layers.Dense(2, kernel_initializer="zeros"), scale := Scale()])
    network.layers[0].bias.assign([1.0, 2.0])
    agent = kerasrl.DQN(network=network, observation_space=VECTOR, action_space=spaces.Discrete(2))
    assert (agent.value(X), agent.act(X)) == (2, 1)
    scale.factor = 3.0
    assert agent.value(X) == 6
    scale.negates = True
    assert agent.act(X) == 0

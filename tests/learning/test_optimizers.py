"""Keras's optimizers and their options, with one optimizer and with several."""

import json
import warnings

import keras
import numpy as np
import pytest
from keras import callbacks, ops, optimizers
from keras.optimizers import SGD, Adam, LossScaleOptimizer, MultiOptimizer, OptimizerMap

import kerasrl
from kerasrl import backend
from kerasrl.backend import private
from kerasrl.learning.exclusions import DecayExclusions
from kerasrl.learning.minimize import minimize
from kerasrl.learning.optimizers import Optimizers
from tests.toys import VECTOR, Random, Steady, action_space_for, assert_same_weights, fit, random_for, small

WRAPPERS = (optimizers.Optimizer, LossScaleOptimizer, MultiOptimizer)
CLASSES = [c for c in vars(optimizers).values() if isinstance(c, type) and issubclass(c, WRAPPERS[0])]
MAKERS = {cls.__name__: cls for cls in CLASSES if cls not in WRAPPERS} | {
    "ema": lambda: SGD(0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
    "accumulation": lambda: Adam(0.1, gradient_accumulation_steps=2, use_ema=True, amsgrad=True),
    "clipnorm": lambda: SGD(0.1, momentum=0.5, clipnorm=0.1, loss_scale_factor=8.0),
    "clipvalue": lambda: SGD(0.1, clipvalue=0.1, weight_decay=0.5),
    "schedule": lambda: SGD(Halving(), global_clipnorm=0.1),
    "multi": lambda: MultiOptimizer(OptimizerMap(Adam(0.1, use_ema=True), {"bias": SGD(0.5, momentum=0.5)})),
}
if backend.scales_loss:
    MAKERS["scaled"] = lambda: LossScaleOptimizer(Adam(0.1, use_ema=True), 4.0, 2)


class Halving(optimizers.schedules.LearningRateSchedule):
    """It has no config."""

    def __call__(self, step):
        return 0.5 ** ops.cast(step + 1, "float32")


def weights():
    """Two of them have one name and one shape."""
    values = {"kernel": [[1.0, 2.0], [3.0, -1.0]], "bias": [0.5, -2.0]}
    named = [("kernel", 1), ("kernel", -3), ("bias", 1)]
    return [keras.Variable(np.float32(values[name]) * factor, name=name) for name, factor in named]


def plan(*groups):
    return {f"{name}_optimizer": (SGD(), group) for name, group in zip("ab", groups)}


def keras_step(optimizer, variables):
    optimizer.apply([optimizer.scale_loss(2 * variable.value) for variable in variables], variables)


def assert_close(ours, theirs):
    for first, second in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(first.numpy(), second.numpy(), rtol=2e-4, atol=1e-5)


def built(cls, optimizer=None, **options):
    return small(cls, optimizer, observation_space=VECTOR, action_space=action_space_for(cls), **options)


def flat(agent):
    return np.hstack([np.ravel(variable.numpy()) for variable in agent.trainable_variables])


@pytest.mark.parametrize("name", MAKERS)
def test_a_copy_steps_as_keras_does_when_due_and_after_a_thaw(name):
    ours, theirs, reference = weights(), weights(), MAKERS[name]()
    thawed = keras.Variable(np.ones((2, 2), np.float32), name="kernel")
    group = Optimizers(plan(ours, []), {"optimizer": MAKERS[name]()}, None, lambda: 0, False)
    optimizer = group.named["a_optimizer"]
    state = [*ours, *optimizer.variables]

    def step(due):
        return [minimize(optimizer, ours, lambda: sum(ops.sum(v * v) for v in ours), False, due[0], state, [])]

    update = backend.Function(step, state, False, False)
    for due in (True, False, True, True):
        update([np.array(due)])
    for _ in range(3):
        keras_step(reference, theirs)
    assert_close(ours, theirs)
    group.replan(plan([thawed, *ours[::-1]], []))
    group.replan(plan(ours, []))
    assert group.named["a_optimizer"] is optimizer
    assert_close(optimizer.variables, reference.variables)
    keras_step(optimizer, ours)
    keras_step(reference, theirs)
    assert_close(ours, theirs)


def test_the_average_of_a_thawed_weight_starts_at_that_weight():
    old, new = keras.Variable(1.0), keras.Variable(8.0)
    group = Optimizers(plan([old]), {"optimizer": SGD(0.25, use_ema=True, ema_momentum=0.5)}, None, lambda: 0, False)
    keras_step(group, [old])
    group.replan(plan([new, old]))
    keras_step(group, [new, old])
    group.finalize()
    assert (new.numpy(), old.numpy()) == (6, 0.375)


@pytest.mark.parametrize("cls", [kerasrl.DQN, kerasrl.TD3])
def test_a_fit_with_no_update_keeps_weights_that_were_set_after_compile(cls):
    agent = built(cls, Adam(use_ema=True), warmup_steps=1000)
    for variable in agent.trainable_variables:
        variable.assign(variable + 1)
    before = [variable.numpy() for variable in agent.trainable_variables]
    fit(agent, random_for(cls), 32, callbacks=[callbacks.SwapEMAWeights(swap_on_epoch=True)])
    np.testing.assert_equal([variable.numpy() for variable in agent.trainable_variables], before)


@pytest.mark.parametrize("make", [lambda: SGD(0.0, use_ema=True), lambda: optimizers.ScheduleFreeAdamW(0.0)])
def test_an_optimizers_copies_do_not_undo_an_edit(make):
    agent = built(kerasrl.A2C, make())
    if agent.optimizer.use_ema:
        fit(agent, Random, 32)
    bias = agent.actor.layers[-1].bias
    bias.assign([3.0, 4.0])
    fit(agent, Random, 32)
    assert bias.numpy() == pytest.approx([3, 4], rel=1e-5)


def test_swapping_averages_leaves_training_as_it_was():
    agents = [small(kerasrl.TD3, Adam(0.01, use_ema=True, ema_momentum=0.5)) for _ in range(2)]
    env, seen = random_for(kerasrl.TD3), []
    look = callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(agents[1].actor.get_weights()))
    fit(agents[0], env, 96, epochs=6, callbacks=[kerasrl.callbacks.StopAt("steps", 64)])
    used = [callbacks.SwapEMAWeights(swap_on_epoch=True), look, kerasrl.callbacks.StopAt("steps", 64)]
    fit(agents[1], env, 96, epochs=6, callbacks=used, validation_env=env, validation_episodes=1)
    assert_same_weights(*agents)
    np.testing.assert_equal(seen[-1], agents[1].actor.get_weights())


def test_a_backup_holds_the_weights_and_the_averages_unswapped(tmp_path):
    def stop(epoch, logs):
        if epoch == 2:
            seen.append([variable.numpy() for variable in (*agent.weights, *agent.optimizer.variables)])
            raise KeyboardInterrupt

    seen = []
    for _ in range(2):
        agent = small(kerasrl.DQN, Adam(0.01, use_ema=True))
        used = [callbacks.BackupAndRestore(tmp_path), callbacks.SwapEMAWeights(True)]
        with pytest.raises(KeyboardInterrupt):
            fit(agent, Steady, 96, epochs=3, callbacks=[*used, callbacks.LambdaCallback(on_epoch_begin=stop)])
    np.testing.assert_equal(*seen)
    with pytest.raises(ValueError, match="use_ema=True"):
        fit(small(kerasrl.A2C), Steady, callbacks=[callbacks.SwapEMAWeights()])


def test_exclusions_reach_copies_twins_thawed_weights_and_saved_state():
    def decayed(group, variables):
        group.apply([ops.zeros(variable.shape) for variable in variables], variables)
        return [variable.numpy() for variable in variables]

    def made(exclude):
        variables = [keras.Variable(1.0, name=name) for name in ("kernel", "kernel", "bias", "twin", "bias")]
        optimizer = SGD(0.5, weight_decay=1.0)
        if exclude:
            optimizer.exclude_from_weight_decay([variables[1]], ["bias"])
        twins = [(variables[3], variables[1])]
        group = Optimizers(plan(variables[:1], variables[1:4]), {"optimizer": optimizer}, None, lambda: 0, False, twins)
        return group, variables, DecayExclusions(lambda: group.named, lambda: variables)

    first, second = made(True), made(False)
    second[2].set_state(json.loads(json.dumps(first[2].get_state())))
    assert decayed(second[0], second[1][:4]) == [0.5, 1, 1, 1]
    for (group, variables, _), kernel in ((first, 0.5), (second, 0.25)):
        group.replan(plan(variables[:1], variables[1:]))
        assert decayed(group, variables) == [kernel, 1, 1, 1, 1]


def test_an_assignment_reaches_all_optimizers_or_is_refused():
    agent = built(kerasrl.DDPG)
    several, each = agent.optimizer, [agent.actor_optimizer, agent.critic_optimizer]
    several.learning_rate.assign(0.25)
    several.weight_decay, several.use_ema = 0.5, True
    assert [(float(o.learning_rate), o.weight_decay) for o in each] == [(0.25, 0.5)] * 2
    assert (several.learning_rate.numpy(), several.weight_decay) == (0.25, 0.5)
    assert several.get_config()["critic_optimizer"]["learning_rate"] == 0.25
    fit(agent, random_for(kerasrl.DDPG), 32)
    assert all(map(private.averages, each))
    for name in ("lr", "iterations", "optimizers", "built"):
        with pytest.raises(AttributeError, match=r"agent\.actor_optimizer"):
            setattr(several, name, 1)
    each[1].weight_decay, each[1].learning_rate = 0.1, Halving()
    with pytest.raises(AttributeError, match="differ in `weight_decay`"):
        _ = several.weight_decay
    with pytest.raises(TypeError, match="follows a schedule"):
        several.learning_rate = 0.5
    assert float(each[0].learning_rate) == 0.25


def test_a_function_as_the_rate():
    rates, seen = [0.0], []
    agent = built(kerasrl.A2C, SGD(lambda: rates[0]))
    look = callbacks.LambdaCallback(on_train_batch_end=lambda *_: (seen.append(flat(agent)), rates.reverse()))
    rates.append(0.5)
    fit(agent, Random, 48, epochs=1, callbacks=[look])
    assert not np.array_equal(seen[0], seen[1]) and np.array_equal(seen[1], seen[2])
    assert float(agent.optimizer.learning_rate) == 0.5
    with pytest.raises(TypeError, match=r"takes arguments.*LearningRateSchedule"):
        small(kerasrl.DQN, SGD(lambda step: 0.5))


def test_wrapped_optimizers_follow_steps_and_load(tmp_path):
    rate = kerasrl.BySteps(optimizers.schedules.PolynomialDecay(1.0, 64, 0.0))
    multi = MultiOptimizer(OptimizerMap(Adam(1e-3, use_ema=True), {".*bias": SGD(rate, clipvalue=1e-3)}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        agent = built(kerasrl.DDPG, LossScaleOptimizer(multi))
        fit(agent, random_for(kerasrl.DDPG), 48)
        agent.save(tmp_path / "agent.keras")
        loaded = kerasrl.load_agent(tmp_path / "agent.keras")
    assert any("needs TensorFlow" in str(warning.message) for warning in caught) != backend.scales_loss
    rates = {optimizer.name: float(optimizer.learning_rate) for optimizer in loaded.optimizer.optimizers}
    assert rates == pytest.approx({"actor_0": 0.25, "actor_1": 1e-3, "critic_0": 0.25, "critic_1": 1e-3})
    assert_close(loaded.optimizer.variables, agent.optimizer.variables)


@pytest.mark.parametrize("name", ["agent.keras", "agent.weights.h5"])
def test_exclusions_hold_for_a_twin_and_survive_a_file(name, tmp_path):
    agent, optimizer = built(kerasrl.TD3), SGD(0.5, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(agent.critic.weights[:1], ["^bias$"])
    agent.compile(optimizer)
    if name.endswith(".keras"):
        agent.save(tmp_path / name)
        loaded = kerasrl.load_agent(tmp_path / name)
    else:
        agent.save_weights(tmp_path / name)
        loaded = built(kerasrl.TD3, SGD(0.5, weight_decay=1.0))
        loaded.load_weights(tmp_path / name)
    for each in (agent, loaded):
        variables = each.critic.trainable_variables + each.twin_critic.trainable_variables
        for variable in variables:
            variable.assign(ops.ones(variable.shape))
        each.critic_optimizer.apply([ops.zeros(variable.shape) for variable in variables], variables)
        assert [variable.numpy().mean() for variable in variables] == [1, 1, 0.5, 1] * 2


def test_a_first_update_outside_fit_keeps_weights_that_were_set_after_compile():
    agent = built(kerasrl.DQN, optimizers.ScheduleFreeAdamW(0.0), warmup_steps=0)
    for _ in range(32):
        agent.observe(np.zeros(3), 0, 1.0, np.zeros(3), True)
    bias = agent.network.trainable_variables[-1]
    bias.assign([3.0, 4.0])
    agent.update()
    assert agent.updates
    assert bias.numpy() == pytest.approx([3, 4], rel=1e-5)


def by_steps():
    return kerasrl.BySteps(optimizers.schedules.PolynomialDecay(0.5, 64, 0.0))


def rates_of(agent):
    return [float(leaf.learning_rate) for leaf in getattr(agent.optimizer, "optimizers", [agent.optimizer])]


@pytest.mark.parametrize("cls", [kerasrl.A2C, kerasrl.DDPG])
def test_a_number_takes_over_from_a_schedule_and_survives_files(cls, tmp_path):
    agent, seen = built(cls, SGD(by_steps(), clipnorm=0.1)), []
    scheduler = callbacks.LearningRateScheduler(lambda epoch, rate: [rate, 0.0, 0.125][epoch])
    look = callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(flat(agent)))
    agent.save_weights(tmp_path / "before.weights.h5")
    fit(agent, random_for(cls), 96, epochs=3, callbacks=[scheduler, look])
    assert np.array_equal(seen[0], seen[1]) and not np.array_equal(seen[1], seen[2])
    agent.save(tmp_path / "agent.keras")
    agent.save_weights(tmp_path / "agent.weights.h5")
    resumed = small(cls, SGD(by_steps(), clipnorm=0.1))
    resumed.load_weights(tmp_path / "agent.weights.h5")
    for each in (agent, resumed, kerasrl.load_agent(tmp_path / "agent.keras")):
        assert set(rates_of(each)) == {0.125}
    resumed.load_weights(tmp_path / "before.weights.h5")
    assert set(rates_of(resumed)) == {0.5}


def test_a_plateau_lowers_a_scheduled_rate_and_a_schedule_of_updates_is_refused_at_once():
    plateau = callbacks.ReduceLROnPlateau("reward_per_step", 0.5, patience=1)
    agent = small(kerasrl.A2C, SGD(by_steps(), clipnorm=0.1))
    assert fit(agent, Steady, 48, epochs=3, callbacks=[plateau])["learning_rate"] == [0.375, 0.25, 0.125]
    agent.compile(SGD(Halving()))
    with pytest.raises(TypeError, match="BySteps"):
        fit(agent, Steady, callbacks=[plateau])
    assert agent.steps == 48


def test_compile_keeps_what_it_is_not_given():
    agent = built(kerasrl.SAC, SGD(by_steps()), compile_with={"loss": "mae", "metrics": ["mse"]})
    actor, loss, metrics = agent.actor_optimizer, agent.loss, agent.metrics
    agent.compile(critic_optimizer=Adam(0.25))
    with pytest.raises(ValueError, match="other_optimizer"):
        agent.compile(other_optimizer="sgd", loss="mse")
    agent.compile(run_eagerly=True)
    assert (agent.actor_optimizer, agent.loss, agent.metrics, rates_of(agent)) == (
        actor,
        loss,
        metrics,
        [0.5, 0.25, 0.5],
    )
    agent.compile(Adam(0.125), metrics=[])
    assert (agent.loss, agent.metrics, rates_of(agent)) == (loss, [], [0.125] * 3)


@pytest.mark.parametrize(("cls", "beta_2"), [(kerasrl.IMPALA, 0.99), (kerasrl.SAC, 0.999)])
def test_a_tuned_optimizer_takes_a_rate_before_it_is_built(cls, beta_2):
    agent = small(cls)
    agent.optimizer.learning_rate = 0.25
    with pytest.raises(ValueError, match="Did you mean `learning_rate`"):
        agent.optimizer.lr = 0.5
    agent.compile(metrics=["mae"])
    agent.evaluate(random_for(cls), 1, verbose=0)
    assert (set(rates_of(agent)), agent.optimizer.beta_2) == ({0.25}, beta_2)


def test_patterns_that_miss_a_twin_are_refused():
    agent = built(kerasrl.TD3)
    agent.compile(MultiOptimizer(OptimizerMap(Adam(), {agent.critic.weights[0].path: SGD()})))
    with pytest.raises(ValueError, match="patterns that match both"):
        fit(agent, random_for(kerasrl.TD3))
    assert agent.steps == 0

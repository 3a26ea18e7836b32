"""Equal traces share a program, and no others do."""

import gc
import math
import weakref

import keras
import numpy as np
import pytest
from keras import ops

import kerasrl
from kerasrl import backend
from kerasrl.backend import sharing
from tests import tensor_toys
from tests.toys import fit, random_for, small

ONE = np.ones(2, np.float32)


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    monkeypatch.setattr(sharing, "_programs", fresh := type(sharing._programs)())
    return fresh


def run(fn, state=(), jit=False, x=ONE):
    return backend.Function(lambda x: [fn(x)], state, jit, eager=False)(x)[0]


def trained(cls, env=None, **settings):
    agent = small(cls, **settings)
    fit(agent, env or random_for(cls), num_envs=2)
    assert agent.updates
    return agent


def weights(agent):
    return np.concatenate([weight.ravel() for weight in agent.get_weights()])


@pytest.mark.parametrize("jit", [False, True])
def test_each_caller_keeps_its_own_variables(programs, jit):
    def counter(start):
        total = keras.Variable(start)
        return total, backend.Function(lambda x: [total.assign_add(x[0]) * 0 + x], [total], jit, eager=False)

    (first, add_to_first), (second, add_to_second) = counter(10.0), counter(20.0)
    for call in (add_to_first, add_to_second, add_to_second):
        call(ONE)
    assert (first.numpy(), second.numpy(), len(programs)) == (11, 22, 1)


def in_loop(body):
    return lambda x: backend.loop(lambda x: x[0] < 5, lambda x: (body(x),), (x,), [])[0]


def in_branch(first, second):
    return lambda x: backend.when(x[0] > 0, lambda: first(x), lambda: second(x), [])


TABLES = np.zeros((2, 5000), np.float32)
TABLES[1, 2500] = 1


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (lambda x: x + 1, lambda x: x + 2, (2, 3)),
        (lambda x: x - x * 3, lambda x: x * 3 - x, (-2, 2)),
        (in_loop(lambda x: x + 2), in_loop(lambda x: x + 3), (5, 7)),
        (in_branch(ops.negative, ops.square), in_branch(ops.square, ops.negative), (-1, 1)),
        (*[lambda x, table=table: x * ops.sum(x[0] * table) for table in TABLES], (0, 1)),
    ],
    ids=["constant", "order", "loop", "branches", "table"],
)
def test_traces_that_differ_anywhere_give_their_own_results(first, second, expected):
    assert (run(first)[0], run(second)[0]) == expected


def test_the_cache_is_bounded_and_a_dropped_program_still_runs(programs, monkeypatch):
    monkeypatch.setattr(sharing, "MOST_PROGRAMS", 2)
    oldest = backend.Function(lambda x: [x + 9], [], False, eager=False)
    oldest(ONE)
    assert [run(lambda x, n=n: x + n)[0] for n in (1, 2, 9, 3, 4)] == [2, 3, 10, 4, 5]
    gc.collect()
    assert (len(programs), oldest(ONE)[0][0]) == (2, 10)


@pytest.mark.tensorflow
def test_a_program_with_a_state_of_its_own_is_not_shared(programs):
    import tensorflow as tf

    assert run(lambda x: tf.random.uniform((), seed=1)) == run(lambda x: tf.random.uniform((), seed=1))
    assert not programs


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x * n,
        lambda x, n: n * x - (1 - n) ** 2 / 3,
        lambda x, n: ops.where(x > 0, -n, x) + ops.convert_to_tensor(n),
        lambda x, n: in_loop(lambda y: y + n)(x),
    ],
)
def test_a_float_is_an_argument(programs, use):
    found = [run(lambda x, n=n: use(x, backend.as_argument(n))) for n in (0.3, 0.7)]
    assert len(programs) == 1
    np.testing.assert_allclose(found, [run(lambda x, n=n: use(x, n)) for n in (0.3, 0.7)], rtol=1e-6)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: ops.clip(x, -n, n) + ops.minimum(x, n) + ops.power(n, x) + ops.exp(n) + ops.cast(n, "float32"),
        lambda x, n: x * math.log(n) + round(n) + len(f"{n:.3f}"),
        lambda x, n: x if n > 0.5 and isinstance(n, float) else -x,
        lambda x, n: ops.cast(x, "float16") * n + ops.minimum(ops.cast(x, "float16"), n),
        lambda x, n: ops.convert_to_tensor(ONE * n) + n ** np.arange(2, dtype="f") + np.float32(2) * n + x,
        lambda x, n: ops.full((2,), n) + ops.full_like(x, n) + ops.array([n, 1.0]) + ops.leaky_relu(-x, n),
        lambda x, n: keras.random.normal((2,), n, n, seed=0) + keras.random.dropout(x, n, seed=0),
        lambda x, n: keras.losses.huber(x, 0 * x, delta=n) + ops.mean(ops.linspace(0.0, n, 3)),
    ],
)
def test_any_other_use_of_it_is_that_of_a_float(use):
    for number in (0.3, 0.7):
        found, expected = run(lambda x: use(x, backend.as_argument(number))), run(lambda x: use(x, number))  # noqa: B023
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-3 if found.dtype == np.float16 else 1e-6)


class Weighted(kerasrl.PPO):
    def __init__(self, bonus=0.1, **kwargs):
        super().__init__(**kwargs)
        self.bonus = bonus

    def compute_losses(self, data):
        loss, logs = super().compute_losses(data)
        return loss - self.bonus * logs["entropy"], logs


@pytest.mark.parametrize(
    ("cls", "changes"),
    [
        (Weighted, {"bonus": 0.3, "gae_lambda": 0.5, "critic_weight": 0.2}),
        (kerasrl.DQN, {}),
        (kerasrl.SAC, {"target_update_rate": 0.1}),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_second_agent_compiles_nothing_and_learns_as_it_would_alone(programs, cls, changes, compiled):
    env = tensor_toys.random_for(cls) if compiled else None
    settings = {"seed": 1, "gamma": 0.9, **changes}
    alone = weights(trained(cls, env, **settings))
    programs.clear()
    first = weakref.ref(trained(cls, env, seed=0))
    compiled_once = set(programs)
    np.testing.assert_array_equal(weights(trained(cls, env, **settings)), alone)
    assert set(programs) == compiled_once != set()
    gc.collect()
    assert first() is None


@pytest.mark.tensorflow
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("cls", [keras.optimizers.Adam, keras.optimizers.AdamW])
def test_adam_in_one_op_is_kerass_adam(cls, jit):
    def after(apply):
        variable = keras.Variable(np.array([1, -2], np.float32))
        optimizer = cls(0.1, beta_1=0.8, epsilon=0.01, clipvalue=2, gradient_accumulation_steps=2)
        optimizer.build([variable])
        step = backend.Function(lambda x: apply(optimizer, [x * variable], [variable]) or [x], [], jit, eager=False)
        for number in range(8):
            step(ONE * number)
        assert "update_step" not in vars(optimizer)
        return np.concatenate([np.ravel(each.numpy()) for each in (variable, *optimizer.variables)])

    np.testing.assert_allclose(after(backend.apply), after(cls.apply), rtol=1e-4)

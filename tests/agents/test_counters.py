"""`steps` and `updates` inside compiled code: exact however large, and usable as the tensors that they stand for."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import ops

import kerasrl
from kerasrl import backend
from kerasrl.learning.count import Count, digits
from kerasrl.ops import Categorical
from tests.toys import VECTOR, Random, fit, small

DECAY = keras.optimizers.schedules.PolynomialDecay(1.0, 100, 0.1)
PIECES = keras.optimizers.schedules.PiecewiseConstantDecay([5, 20], [1.0, 0.5, 0.1])
COSINE = keras.optimizers.schedules.CosineDecay(1.0, 100, warmup_target=2.0, warmup_steps=20)
EITHER = [
    *("n + 1", "1 + n", "n - 20", "20 - n", "n * 3", "3 * n", "n % 5", "n // 5", "100 % n", "100 // n", "n ** 2"),
    *("n / 4", "-n", "abs(n - 20)", "n > 3", "3 >= n", "n == 12", "n != 12", "(n + 1) % 13 == 0", "n % -5", "n + n"),
    *("n * n", "n * like", "like * n", "like + n", "n - like", "like - n", "like < n", "n < like", "n % like"),
    *("ops.minimum(n, 9)", "ops.maximum(9, n)", "ops.clip(n, 0, 9)", "ops.cast(n, 'float32')", "ops.cast(n, 'int32')"),
    *("ops.mod(n, 5)", "ops.equal(n, 12)", "ops.where(n > 3, n, 0)", "ops.stack([n, n])", "ops.convert_to_tensor(n)"),
    *("ops.ones_like(n)", "ops.reshape(n, (1,))", "ops.expand_dims(n, 0)", "n[None]", "ops.add(n, 1)", "ops.sqrt(n)"),
    *("ops.power(0.99, n)", "ops.divide(n, 7)", "ops.full((2,), n)", "ops.cond(n > 3, lambda: n, lambda: n + 1)"),
    *("ops.stop_gradient(n)", "ops.mean(n)", "ops.log1p(n)", "ops.ndim(n)", "DECAY(n)", "PIECES(n)", "COSINE(n)"),
]
FORMULAS = {
    "float32": [
        *EITHER,
        *("n * 1e-5", "1 - n / 1e5", "0.99 ** n", "n / (n + 1e4)", "n % 2.5", "n > 11.5", "n < 1e20", "n + 1e20"),
        *("n % 5e9", "n // 5e9", "ops.exp(-n / 10)", "np.float32(2) * n", "np.ones(2, 'float32') * n", "ops.sin(n)"),
    ],
    "int32": [
        *EITHER,
        *(
            "n & 1",
            "ops.arange(20)[n % 20]",
            "ops.take(ops.arange(20), n)",
            "ops.one_hot(n, 20)",
            "ops.greater(n, 5.0)",
        ),
    ],
}


def compiled(formulas, count, dtype, jit=False, plain=False):
    """Each formula of `n`, which is a `Count`, or if `plain` a tensor."""

    def run(arguments):
        (pair,) = arguments
        n = ops.cast(pair[1], dtype) if plain else Count(pair[0], pair[1], dtype)
        names = globals() | {"n": n, "like": ops.cast(pair[0] + 5, dtype)}
        return [ops.cast(eval(formula, names), "float32") for formula in formulas]

    results = backend.Function(run, [], jit, False)((np.array(digits(count), np.int32),))
    return {formula: np.asarray(result).tolist() for formula, result in zip(formulas, results, strict=True)}


@pytest.mark.parametrize("dtype", FORMULAS)
def test_formulas_give_what_they_do_for_a_plain_tensor(dtype):
    ours, theirs = (compiled(FORMULAS[dtype], 12, dtype, plain=plain) for plain in (False, True))
    for formula in FORMULAS[dtype]:
        np.testing.assert_allclose(ours[formula], theirs[formula], rtol=1e-6, err_msg=formula)


@pytest.mark.parametrize(("dtype", "jit"), [("float32", True), ("int32", False)])
@pytest.mark.parametrize("count", [2**24 + 1, 2**31 + 1, 2**36 + 2**29 - 1])
def test_whole_number_formulas_are_exact(count, dtype, jit):
    formulas = [f"n - {count - 3}", f"{count + 3} - n", f"n == {count}", f"n > {count - 1}", f"n >= {count + 1}.0"]
    formulas += ["n % 2", "(n + 1) % 1000", "n // 1_000_003", "n // 600_000_007", "ops.minimum(n, 9)"]
    formulas += [f"(n - {count % 600_000_007}) % 600_000_007", "n // 1 > 0"]
    expected = {formula: float(eval(formula.replace("ops.minimum", "min"), {"n": count})) for formula in formulas}
    assert compiled(formulas, count, dtype, jit) == expected


class Clockwork(kerasrl.OffPolicyAgent):
    """Acts `(steps + updates) % 7`, and counts its even updates in a variable."""

    def build_networks(self):
        self.evens = self.add_weight(shape=(), initializer="zeros")

    def policy(self, observation, action_mask=None):
        logits = 100 * ops.one_hot((self.updates + self.steps) % 7, 7)
        return Categorical(ops.zeros_like(observation[:, :1]) + logits)

    def train_step(self, data):
        def loss():
            return -self.evens, self.updates - self.start

        _, aux = self.minimize(self.optimizer, [self.evens], loss, has_aux=True, when=self.updates % 2 == 0)
        return {"loss": aux, "update": self.updates - self.start, "step": self.steps - self.start, "all": self.steps}


@pytest.mark.parametrize(("start", "jit"), [(2**24 + 1, False), (2**31 + 1, True)])
def test_an_agent_counts_exactly(start, jit, tmp_path):
    def make():
        known = {"observation_space": VECTOR, "action_space": spaces.Discrete(7), "warmup_steps": 0}
        return small(Clockwork, keras.optimizers.SGD(1.0), compile_with={"jit_compile": jit}, **known)

    old = make()
    old.start = old._clock.steps = old._clock.updates = start
    old.save_weights(tmp_path / "old.weights.h5")
    agent = make()
    agent.load_weights(tmp_path / "old.weights.h5")
    agent.start = start
    assert agent.act(np.zeros(3)) == 2 * start % 7
    history = fit(agent, Random(action_space=spaces.Discrete(7)), 32)
    assert (history["step"], history["update"]) == ([16, 32], [1.5, 5.5])
    assert history["loss"] == [1, 3] and agent.evens.numpy() == 4
    assert history["all"] == pytest.approx([start, start], rel=1e-5)
    assert (agent.steps, agent.updates) == (start + 32, start + 8)
    assert agent.act(np.zeros(3)) == (2 * start + 40) % 7
    assert agent(np.zeros((1, 3), np.float32))[0] == (2 * start + 40) % 7


@pytest.mark.parametrize("eager", [False, True])
def test_a_counter_can_be_assigned_to_a_variable(eager):
    class Stamped(kerasrl.A2C):
        def build_networks(self):
            super().build_networks()
            self.stamp = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def train_step(self, data):
            since = self.steps - self.stamp
            product = self.stamp * self.steps
            self.stamp.assign(self.steps)
            return {"loss": since, "product": product}

    history = fit(small(Stamped, compile_with={"run_eagerly": eager}), Random(), 32)
    assert (history["loss"], history["product"]) == ([16, 16], [0, 16 * 32])

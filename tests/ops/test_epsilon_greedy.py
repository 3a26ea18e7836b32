import numpy as np
from keras import ops

from kerasrl.ops import EpsilonGreedy


def test_log_prob_and_entropy_count_only_legal_choices():
    values, mask = ops.convert_to_tensor([[0.0, 1.0, 2.0]] * 2), ops.convert_to_tensor([[True, True, False]] * 2)
    policy = EpsilonGreedy(values, 0.2, mask)
    np.testing.assert_allclose(policy.log_prob(ops.convert_to_tensor([1, 0])), np.log([0.9, 0.1]), rtol=1e-5)
    np.testing.assert_allclose(policy.entropy(), [0.325083] * 2, rtol=1e-5)


def test_log_prob_takes_factors_and_sequences():
    policy = EpsilonGreedy(ops.convert_to_tensor([[[0.0, 0, 0, 1, 0, 0]] * 2]), 0.6, sizes=(2, 3))
    found = policy.log_prob(ops.convert_to_tensor([[[1, 0], [0, 1]]], "int32"))
    np.testing.assert_allclose(found, np.log([[0.5, 0.1]]), rtol=1e-5)

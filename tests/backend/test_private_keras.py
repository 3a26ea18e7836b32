"""Fails when Keras changes a private name of its optimizers that `backend.private` relies on."""

import re

import keras
import pytest
from keras import optimizers

from kerasrl.backend import private


@pytest.mark.skipif(not hasattr(optimizers, "ScheduleFreeAdamW"), reason="needs a newer Keras")
def test_trained_variables_and_their_copies():
    variable, optimizer = keras.Variable(2.0), optimizers.ScheduleFreeAdamW(use_ema=True)
    optimizer.build([variable])
    assert private.trained_by(optimizer)[0] is variable
    assert [copy.numpy() for _, copy in private.schedule_free_copies(optimizer)] == [2]
    private.averages(optimizer)[0][1].assign(5.0)
    optimizer.finalize_variable_values([variable])
    assert variable.numpy() == 5


@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="needs a newer Keras")
def test_optimizer_map():
    choose = optimizers.OptimizerMap(optimizers.SGD())
    assert private.optimizer_map(optimizers.MultiOptimizer(choose)) is choose


def test_decay_exclusions():
    variables = [keras.Variable(1.0, name=name) for name in "abc"]
    optimizer = optimizers.SGD(0.5, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(variables[:1], ["c"])
    keys = [private.variable_key(optimizer, variable) for variable in variables]
    assert private.decay_exclusions(optimizer) == ({keys[0]}, re.compile("c"))
    optimizer.build(variables)
    private.set_decay_exclusions(optimizer, {keys[1]}, re.compile("c"))
    optimizer.apply([keras.ops.zeros(())] * 3, variables)
    assert [variable.numpy() for variable in variables] == [0.5, 1, 1]

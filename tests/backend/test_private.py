"""Fails when Keras or TensorFlow changes a private name that `backend.private` relies on."""

import os

import keras
import numpy as np
import pytest

from kerasrl.backend import private


def test_backup_file_names(tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    backup = keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
    model.fit(np.ones((1, 1)), np.ones((1, 1)), callbacks=[backup], verbose=0)
    assert set(os.listdir(tmp_path)) == {private.BACKUP_WEIGHTS, private.BACKUP_EPOCH}


def test_learning_rate_source():
    schedule = keras.optimizers.schedules.CosineDecay(1.0, 10)
    assert private.learning_rate_source(keras.optimizers.Adam(schedule)) is schedule


def test_metric_direction():
    assert private.metric_direction(keras.metrics.BinaryAccuracy()) == "max"
    assert private.metric_direction(keras.metrics.MeanAbsoluteError()) == "min"


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")
def test_replace_jax_value():
    variable = keras.Variable(1.0)
    private.replace_jax_value(variable, keras.ops.convert_to_tensor(2.0))
    assert variable.numpy() == 2


@pytest.mark.tensorflow
def test_direct_call():
    import tensorflow as tf

    total = tf.Variable(1.0)
    concrete = tf.function(lambda x: [total.assign_add(x) + 0, 2 * x]).get_concrete_function(tf.TensorSpec(()))
    assert [float(output) for output in private.direct_call(concrete)([np.array(3, np.float32)])] == [4, 6]
    assert total.numpy() == 4


@pytest.mark.tensorflow
def test_direct_read_gives_values_that_later_updates_leave_alone():
    import tensorflow as tf

    weight, count = tf.Variable([1.0, 2.0]), tf.Variable(3)
    read = private.direct_read([(weight.handle, weight.dtype), (count.handle, count.dtype)])
    before = read()
    tf.function(lambda: weight.assign_add([1.0, 1.0]), jit_compile=True)()
    count.assign_add(1)
    assert [array.tolist() for array in before] == [[1, 2], 3]
    assert [array.tolist() for array in read()] == [[2, 3], 4]


def test_inner_layers():
    outer = keras.layers.TimeDistributed(inner := keras.layers.Dense(1))
    assert private.inner_layers(outer) == [inner]


def test_producer():
    given, layer = keras.Input((2,)), keras.layers.Dropout(0.5)
    operation, arguments, keywords, index = private.producer(layer(given, training=True))
    assert (operation, arguments[0] is given, keywords, index) == (layer, True, {"training": True}, 0)


@pytest.mark.parametrize(("name", "expected"), [("a.keras", True), ("a.weights.h5", False)])
def test_is_in_archive(name, expected, tmp_path):
    found = []

    class Watcher(keras.Model):
        def save_own_variables(self, store):
            found.append(private.is_in_archive(store))

    model = Watcher()
    model.build(None)
    (model.save if expected else model.save_weights)(tmp_path / name)
    assert found == [expected]


def test_undo_changes():
    layer = keras.layers.Dense(1)
    undo = private.undo_changes(layer)
    layer.build((None, 2))
    undo()
    assert (layer.built, layer.weights) == (False, [])
    layer.build((None, 3))
    assert [weight.shape for weight in layer.weights] == [(3, 1), (1,)]

import pytest
import tensorflow as tf

import tf_gelu
from tests.helpers import normal, python

STOCK = tf.nn.gelu


def test_import_patches_nothing():
    with tf_gelu.count_kernels() as counts:
        tf.nn.gelu(1.0)
    assert not counts


@pytest.mark.parametrize("order", [1, -1])
def test_patches_nest_and_end_in_any_order(order):
    first, second = [tf_gelu.patch(), tf_gelu.patch()][::order]
    first.undo()
    first.undo()
    assert tf.nn.gelu.__wrapped__ is STOCK
    second.undo()
    assert tf.nn.gelu is tf.compat.v2.nn.gelu is STOCK


def test_an_exception_undoes_it():
    with pytest.raises(KeyError), tf_gelu.patch():
        raise KeyError
    assert tf.nn.gelu is STOCK


def test_a_function_keeps_what_it_was_traced_with():
    x = normal(3)
    before, during = tf.function(lambda x: tf.nn.gelu(x)), tf.function(lambda x: tf.nn.gelu(x) + 1)
    before(x)
    with tf_gelu.patch(), tf_gelu.count_kernels() as patched:
        before(x), during(x)
    with tf_gelu.count_kernels() as undone:
        during(x)
    assert patched == undone == {"Gelu": 1}


def test_the_patched_function_is_saved_as_the_original():
    with tf_gelu.patch():
        assert tf.keras.activations.serialize(tf.nn.gelu) == tf.keras.activations.serialize(STOCK)


def test_files_saved_under_it_load_without_tf_gelu(tmp_path):
    with tf_gelu.patch():
        dense = tf.keras.layers.Dense(1, "gelu", kernel_initializer="ones")
        model = tf.keras.Sequential([tf.keras.Input((1,)), dense])
        model.save(tmp_path / "model.keras")
        model.export(str(tmp_path / "exported"), verbose=False)
    python(
        """
        import sys, tensorflow as tf
        saved = tf.saved_model.load("exported")
        for model in tf.keras.models.load_model("model.keras"), saved.serve:
            assert abs(model(tf.ones([1, 1])) - 0.8413447) < 1e-6
        assert "tf_gelu" not in sys.modules
        """,
        cwd=tmp_path,
    )

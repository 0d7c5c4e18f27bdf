import pickle
import sys
import warnings

import cloudpickle
import numpy as np
import pytest
import tensorflow as tf

import tf_gelu
from tests.helpers import normal, python
from tf_gelu import _patch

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
    assert tf.nn.gelu is not STOCK
    second.undo()
    assert tf.nn.gelu is tf.compat.v2.nn.gelu is STOCK


def test_an_exception_undoes_it():
    with pytest.raises(KeyError), tf_gelu.patch():
        raise KeyError
    assert tf.nn.gelu is STOCK


@pytest.mark.kernels
def test_a_function_keeps_what_it_was_traced_with():
    x = normal(3)
    before, during = tf.function(lambda x: tf.nn.gelu(x)), tf.function(lambda x: tf.nn.gelu(x) + 1)
    before(x)
    with tf_gelu.patch(), tf_gelu.count_kernels() as patched:
        before(x), during(x)
    with tf_gelu.count_kernels() as undone:
        during(x)
    assert patched == undone == {"Gelu": 1}


def test_the_patched_function_is_saved_as_tensorflows():
    with tf_gelu.patch():
        config = tf.keras.activations.serialize(tf.nn.gelu)
        pickled = [module.dumps(tf.nn.gelu) for module in (pickle, cloudpickle)]
        assert [pickle.loads(data) for data in pickled] == [tf.nn.gelu] * 2
        assert pickle.loads(pickle.dumps(STOCK)) is STOCK
        kept = tf.nn.gelu
    if tf.keras.activations.serialize(STOCK) == "gelu":  # Keras 3.15 saves the bare name
        assert config == "gelu"
    else:
        assert getattr(sys.modules[config["module"]], config["config"]) is STOCK
    assert [pickle.loads(data) for data in pickled] == [STOCK] * 2
    assert pickle.loads(pickle.dumps(kept)) is kept


@pytest.mark.parametrize("approximate", [tf.constant(True), tf.constant(False), 2, "none", 0.0])
def test_approximate_means_what_it_means_to_stock(approximate):
    expected = STOCK(-2.0, approximate)
    with tf_gelu.patch():
        assert float(tf.nn.gelu(-2.0, approximate)) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.kernels
def test_as_an_argument_of_a_function(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # raises where it would warn

    @tf.function
    def apply(x, activation):
        return activation(x)

    with tf_gelu.patch(), tf_gelu.count_kernels() as counts:
        for activation in (tf.nn.gelu, tf_gelu.gelu, tf_gelu.gelu_tanh):
            apply(tf.ragged.constant([[1.0], []]), activation)
    assert counts == {"Gelu": 3}


def test_an_extension_type_keeps_its_own_gelu():
    class Boxed(tf.experimental.ExtensionType):
        values: tf.Tensor

    @tf.experimental.dispatch_for_api(tf.nn.gelu, {"features": Boxed})
    def own(features, approximate=False, name=None):
        return "own"

    with tf_gelu.patch():
        assert tf.nn.gelu(Boxed(1.0)) == "own"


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


def test_a_block_that_routes_nothing_warns_once(monkeypatch):
    def warnings_of(*blocks):
        monkeypatch.setattr(_patch, "_worth_a_warning", True)  # as in a new process
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for block in blocks:
                with tf_gelu.patch():
                    block()
        return [(str(w.message)[:25], w.filename) for w in caught if "gelu" in str(w.message)]

    assert warnings_of(list, list) == [("Nothing called tf.nn.gelu", __file__)]
    assert warnings_of(lambda: tf.nn.gelu(1.0), list) == []


@pytest.mark.kernels
def test_a_function_that_is_spelled_by_hand(tmp_path, monkeypatch):
    """Its module is imported under the patch, and no longer has one name of the table."""
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # raises where it would warn
    source = "import tensorflow as tf\ndef quick(x):\n    return x * tf.sigmoid(1.702 * x)\n"
    (tmp_path / "a_library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(_patch._SPELLED, "a_library", {"gone": "none", "quick": "quick"})
    x = normal(3)
    with tf_gelu.count_kernels() as counts:
        with tf_gelu.patch():
            assert "a_library" not in sys.modules
            from a_library import quick

            ours = [quick(x), tf.function(lambda x: quick(x))(x)]
            later = tf.function(quick)
        stock = later(x)
    assert counts == {"Gelu": 2}
    np.testing.assert_allclose(ours, [stock, stock], rtol=1e-6)

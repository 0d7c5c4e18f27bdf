"""Also run under tf_keras, by test_processes.py."""

import numpy as np
import pytest
import tensorflow as tf

import tf_gelu
from tests.helpers import normal, python
from verify import reference

keras = tf.keras
Dense = keras.layers.Dense
pytestmark = pytest.mark.usefixtures("device")


def test_layer_and_its_config(form):
    layer = tf_gelu.GELU.from_config(tf_gelu.GELU(form, name="mine").get_config())
    x = normal(2, 3)
    assert layer.name == "mine"
    np.testing.assert_allclose(layer(x), reference.derivative(form, x), rtol=1e-6)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_training(policy, has_kernels):
    keras.mixed_precision.set_global_policy(policy)
    try:
        keras.utils.set_random_seed(0)
        x = keras.Input((4,))
        hidden = tf_gelu.GELU()(Dense(16)(x))
        gated = tf_gelu.GeGLU(True)([Dense(16)(hidden), Dense(16)(hidden)])
        model = keras.Model(x, Dense(4, dtype="float32")(gated))
        model.compile(keras.optimizers.Adam(0.02), "mse", jit_compile=False)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert tf.as_dtype(gated.dtype) == policy.removeprefix("mixed_")
    data = normal(256, 4, scale=1)
    with tf_gelu.count_kernels() as counts:
        losses = model.fit(data, abs(data), epochs=12, verbose=0).history["loss"]
    expected = {"Gelu", "GeluGrad", "Geglu", "GegluGrad"} if has_kernels else set()
    assert {op.removeprefix("Bias") for op in counts} == expected
    assert losses[-1] < losses[0] / 5


def test_masks_pass_through():
    tokens, others = keras.Input((3,), dtype="int32"), keras.Input((3,), dtype="int32")
    embed = keras.layers.Embedding(4, 2, mask_zero=True)
    plain = tf_gelu.GELU()(embed(tokens))
    gated = tf_gelu.GeGLU()([plain, embed(others)])
    pool = keras.layers.GlobalAveragePooling1D()
    model = keras.Model([tokens, others], [pool(plain), pool(gated)])
    got = model([tf.constant([[1, 2, 0]]), tf.constant([[3, 0, 1]])])
    table = embed.get_weights()[0]
    activated = reference.derivative("none", table)
    np.testing.assert_allclose(got[0][0], activated[1:3].mean(0), rtol=1e-4)
    np.testing.assert_allclose(
        got[1][0], reference.derivative("none", activated[1]) * table[3], rtol=1e-5
    )


def test_geglu_rejects_what_is_not_a_pair():
    a, b = keras.Input((3,)), keras.Input((4,))
    for inputs in (a, [a, a, a], tf.ones([2, 3])):
        with pytest.raises(ValueError, match=r"\[gate, value\]"):
            tf_gelu.GeGLU()(inputs)
    with pytest.raises(ValueError, match=r"\(None, 3\) and \(None, 4\)"):
        tf_gelu.GeGLU()([a, b])


def test_functions_on_symbols_leave_a_model_that_compiles():
    x = keras.Input((3,))
    twice = tf_gelu.gelu(tf_gelu.gelu(x, name="same/name"), name="same/name")
    model, data = keras.Model(x, tf_gelu.geglu(twice, x)), normal(2, 3)
    expected = reference.derivative("none", data)
    expected = reference.derivative("none", reference.derivative("none", expected)) * data.numpy()
    np.testing.assert_allclose(tf.function(model, jit_compile=True)(data), expected, rtol=1e-4)


def test_every_spelling_loads_in_a_new_process(tmp_path):
    x = keras.Input((3,))
    activations = [tf_gelu.gelu, tf_gelu.gelu_tanh, tf_gelu.gelu_quick, tf_gelu.GELU(True)]
    outputs = [Dense(3, a, kernel_initializer="identity")(x) for a in activations]
    outputs += [tf_gelu.GELU("quick")(x), tf_gelu.gelu_tanh(x), tf_gelu.GeGLU(True)([x, x])]
    outputs += [tf_gelu.geglu(x, x, "quick")]
    keras.Model(x, outputs).save(tmp_path / "model.keras")
    python(
        """
        import sys, numpy as np, tensorflow as tf, tf_gelu
        from tests.helpers import STOCK_ERROR
        from verify import reference

        x = np.float32([[-3, 1, 2]])
        model = tf.keras.models.load_model(sys.argv[1])
        with tf_gelu.count_kernels() as counts:
            got = model(x)
        assert counts == {"Gelu": 6, "Geglu": 2} or not tf_gelu._runtime.library.module, counts
        forms = ["none", "tanh", "quick", "tanh", "quick", "tanh", "tanh", "quick"]
        expected = [reference.derivative(f, x) * (x if i > 5 else 1) for i, f in enumerate(forms)]
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=STOCK_ERROR)
        """,
        tmp_path / "model.keras",
    )


def test_a_function_on_a_symbol_names_its_layer():
    keras.backend.clear_session()  # Keras numbers a name that it has seen before
    x = keras.Input((3,))
    hidden = tf_gelu.gelu(tf_gelu.GELU()(tf_gelu.gelu(x, name="first")), name="gelu")
    hidden = tf_gelu.gelu(Dense(3, name="shared")(hidden), name="shared")
    model = keras.Model(x, tf_gelu.geglu(hidden, x, name="gate"))
    assert isinstance(model.get_layer("first"), tf_gelu.GELU)
    assert isinstance(model.get_layer("gate"), tf_gelu.GeGLU)


@pytest.mark.skipif(hasattr(keras, "ops"), reason="these are formats of tf_keras")
@pytest.mark.parametrize("name", ["saved_model", "model.h5"])
def test_older_formats_keep_our_activations(name, tmp_path):
    activations = [tf_gelu.gelu, tf_gelu.gelu_tanh, tf_gelu.gelu_quick]
    layers = [Dense(2, a) for a in activations] + [keras.layers.Activation(tf_gelu.gelu)]
    model = keras.Sequential([keras.Input((2,)), *layers, tf_gelu.GELU("quick")])
    model.save(tmp_path / name)
    *loaded, last = keras.models.load_model(tmp_path / name).layers
    assert [layer.activation for layer in loaded] == [*activations, tf_gelu.gelu]
    assert (type(last), last.approximate) == (tf_gelu.GELU, "quick")


@pytest.mark.skipif(hasattr(keras, "ops"), reason="only tf_keras builds models in a graph")
def test_a_layers_output_in_a_graph_is_an_ordinary_tensor():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = keras.Input((1,))
        y = keras.layers.Activation(tf_gelu.gelu)(keras.layers.ReLU()(x))
        assert session.run(y, {x: [[1]]}) == pytest.approx(0.8413447461)


STOCK_SPELLINGS = [
    (lambda x: tf.nn.gelu(x), "none"),
    (lambda x: tf.nn.gelu(x, approximate=True), "tanh"),
    (lambda x: keras.activations.gelu(x), "none"),
    (lambda x: keras.activations.gelu(x, approximate=True), "tanh"),
    (lambda x: Dense(3, "gelu", kernel_initializer="identity")(x), "none"),
] + [(lambda x: keras.ops.gelu(x), "tanh")] * hasattr(keras, "ops")


@pytest.mark.parametrize(("function", "form"), STOCK_SPELLINGS)
def test_patch_reaches_each_spelling(function, form, has_kernels):
    x = normal(2, 3)
    with tf_gelu.count_kernels() as counts:
        function(x)
        with tf_gelu.patch():
            got = function(x)
        function(x)
    assert counts == ({"Gelu": 1} if has_kernels else {})
    np.testing.assert_allclose(got, reference.derivative(form, x), rtol=1e-6)

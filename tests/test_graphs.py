"""Traced graphs hold stock ops, and run our kernels."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tf_gelu
from tests.helpers import STOCK_OPS, assert_fused, derivatives, executed_ops, normal
from tf_gelu import _private
from verify import reference

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(params=["grappler", "no grappler"])
def grappler(request):
    off = request.param == "no grappler"
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": off})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def in_loop(f, x):
    return tf.while_loop(lambda i, _: i < 1, lambda i, y: (i + 1, f(y)), (0, x))[1]


SETTINGS = {
    "plain": lambda f, x: f(x),
    "nested": lambda f, x: tf.function(f)(x),
    "while": in_loop,
    "cond": lambda f, x: tf.cond(x[0] < 100, lambda: f(x), lambda: x),
    "case": lambda f, x: tf.switch_case(tf.cast(x[0] < 100, tf.int32), [lambda: x, lambda: f(x)]),
    "map_fn": lambda f, x: tf.map_fn(f, x),
    "recompute_grad": lambda f, x: tf.recompute_grad(f)(x),
}


@pytest.mark.usefixtures("grappler")
@pytest.mark.parametrize("tape", ["inside", "outside", "tf.gradients"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_only_the_kernels_run(setting, tape, form):
    def forward(x):
        return SETTINGS[setting](lambda x: tf_gelu.gelu(x, form), x)

    step = {
        "inside": tf.function(lambda x: derivatives(forward, x, 1)),
        "outside": lambda x: derivatives(tf.function(forward), x, 1),
        "tf.gradients": tf.function(lambda x: [y := forward(x), *tf.gradients(y, x)]),
    }[tape]
    x, results = normal(5), []
    assert_fused(lambda: results.extend(step(x)), "Gelu", "GeluGrad")
    np.testing.assert_allclose(
        results, [reference.derivative(form, x, k) for k in (0, 1)], rtol=1e-5
    )


def test_the_profiler_would_see_stock_ops():
    assert STOCK_OPS & set(executed_ops(lambda: tf.function(tf.nn.gelu)(normal(5))))


@pytest.mark.usefixtures("grappler")
@pytest.mark.parametrize("parallel", [None, 2])
@pytest.mark.parametrize("setting", ["plain", "nested", "while", "cond"])
def test_tf_data(setting, parallel):
    data = tf.data.Dataset.from_tensor_slices(normal(3, 2))
    data = data.map(lambda x: SETTINGS[setting](tf_gelu.gelu, 2 * x) + 1, parallel)
    assert_fused(lambda: list(data), "Gelu")


@pytest.mark.usefixtures("grappler")
def test_fit_and_predict():
    model = tf.keras.Sequential([tf.keras.layers.Dense(4), tf_gelu.GELU()])
    model.compile("sgd", "mse", jit_compile=False)
    x = normal(8, 4)
    assert_fused(lambda: model.fit(x, x, verbose=0), "Gelu", "GeluGrad")
    assert_fused(lambda: model.predict(x, verbose=0), "Gelu")


@pytest.mark.parametrize("setting", ["plain", "nested"])
def test_session(setting):
    with tf.Graph().as_default():
        x = tf.compat.v1.placeholder(tf.float32)
        y = SETTINGS[setting](tf_gelu.gelu, x)
        with tf.compat.v1.Session() as session, tf_gelu.count_kernels() as counts:
            got = session.run([y, *tf.gradients(y, x)], {x: 1.0})
    np.testing.assert_allclose(got, [0.8413447461, 1.083315471], rtol=1e-6)
    assert counts == {"Gelu": 1, "GeluGrad": 1}


def test_a_dropped_function_is_freed():
    graphs = []
    for _ in range(5):
        step = tf.function(lambda x: derivatives(tf_gelu.gelu, x, 2), autograph=False)
        step(normal(3))
        graphs.append(weakref.ref(step.get_concrete_function(normal(3)).graph))
    del step
    gc.collect()
    assert [graph() for graph in graphs] == [None] * 5


def test_control_dependencies_are_kept():
    count = tf.Variable(0.0)

    @tf.function
    def step(x):
        with tf.control_dependencies([count.assign_add(1.0)]):
            y = tf_gelu.gelu(x)
        with tf.control_dependencies([y]):
            return count + 0

    assert [float(step(normal(3))) for _ in range(2)] == [1, 2]


def tagged(inputs, **attributes):
    outputs = tf.identity_n(inputs)
    for name, value in attributes.items():
        _private.set_attr(outputs[0].op, f"_tf_gelu_{name}", value)
    return outputs


@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        (lambda x: [x], {"op": "Relu", "form": "none"}),
        (lambda x: [x], {"op": "GeluRuntimeInfo", "form": "none"}),
        (lambda x: [x], {"op": "Gelu", "form": "future"}),
        (lambda x: [x], {"op": "Gelu"}),
        (lambda x: [x], {"op": True, "form": "none"}),
        (lambda x: [], {"op": "Gelu", "form": "none"}),
        (lambda x: [x, x], {"op": "Gelu", "form": "none"}),
        (lambda x: [x], {"op": "GeluGrad", "form": "none"}),
        (lambda x: [tf.cast(x, tf.float64)], {"op": "Gelu", "form": "none"}),
    ],
)
def test_a_malformed_tag_runs_its_stock_ops(operands, attributes):
    def triple(x):
        return tagged([3 * x, *operands(x)], **attributes)[0]

    assert np.array(derivatives(tf.function(triple), tf.constant(2.0), 1)).tolist() == [6, 3]


def test_a_tag_on_integers_runs_its_stock_ops():
    assert tf.function(lambda x: tagged([3 * x, x], op="Gelu", form="none")[0])(tf.constant(2)) == 6


def test_a_handwritten_tag_is_fused_and_spares_what_others_need():
    @tf.function
    def step(x):
        triple = 3 * x
        return *tagged([triple + 1, x], op="Gelu", form="none"), triple

    np.testing.assert_allclose(step(tf.constant(1.0)), [0.8413447461, 1, 3], rtol=1e-6)

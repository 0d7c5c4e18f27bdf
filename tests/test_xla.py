import itertools

import numpy as np
import pytest
import tensorflow as tf

import tf_gelu
from tests.helpers import derivatives, gelu_derivatives, normal, python
from tf_gelu import _xla_forms
from verify import reference

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(params=["for a CPU", "for a GPU"])
def formulas(request, monkeypatch):
    monkeypatch.setattr(_xla_forms, "has_gpu", lambda: request.param == "for a GPU")


@pytest.mark.parametrize(
    ("dtype", "limit", "formulas"),
    [
        *itertools.product(["float16", "bfloat16"], [1], ["for a CPU", "for a GPU"]),
        ("float32", 256, "for a CPU"),
    ],
    indirect=["formulas"],
)
@pytest.mark.parametrize("tape", ["inside", "outside"])
def test_error_bound(form, dtype, limit, formulas, tape):
    x = np.append(reference.inputs(dtype, 2_000_000), np.array([np.inf, -np.inf, np.nan], dtype))
    if tape == "inside":
        results = tf.function(gelu_derivatives, jit_compile=True)(tf.constant(x), form, 1)
    else:
        results = derivatives(
            tf.function(lambda x: tf_gelu.gelu(x, form), jit_compile=True), tf.constant(x), 1
        )
    for order, got in enumerate(results):
        assert reference.ulps(got, form, x, order).max() <= limit


def test_float64_and_higher_orders(form):
    x = np.linspace(-20, 8, 57)
    results = tf.function(gelu_derivatives, jit_compile=True)(tf.constant(x), form, 3)
    for order, got in enumerate(results):
        true, term = np.array([reference.precise(form, point, order) for point in x], float).T
        assert np.all(np.abs(got - true) <= 1e-12 * np.maximum(term, x == 0) + 1e-300)


@pytest.mark.usefixtures("formulas")
def test_slope_at_zero_is_one_half(form, dtype):
    results = tf.function(gelu_derivatives, jit_compile=True)(tf.zeros([9], dtype), form, 1)
    np.testing.assert_array_equal(np.array(results).astype(float), [[0] * 9, [0.5] * 9])


@pytest.mark.usefixtures("formulas")
def test_special_values(form, dtype):
    x = tf.constant(np.array([-np.inf, np.inf, np.nan]).astype(dtype))
    got = tf.function(gelu_derivatives, jit_compile=True)(x, form, 2)
    expected = [[0, np.inf, np.nan], [0, 1, np.nan], [0, 0, np.nan]]
    np.testing.assert_array_equal(np.array(got).astype(float), expected)


@pytest.mark.usefixtures("formulas")
def test_the_slope_shares_no_exponential_with_the_value(form):
    """XLA would keep a shared one in memory, in float32, until the backward pass."""
    x = normal(5, dtype="bfloat16")

    def exponentials(order):
        step = tf.function(gelu_derivatives, jit_compile=True)
        code = step.experimental_get_compiler_ir(x, form, order)(stage="optimized_hlo")
        return code.count(" exponential(") + code.count(" floor(")

    assert exponentials(1) == 2 * exponentials(0) > 0


def test_a_graph_traced_outside_xla_compiles_too(form):
    x = tf.constant([-np.inf, -9, -1, 0, 2, np.inf, np.nan])
    traced = tf.function(lambda x: tf_gelu.gelu(x, form)).get_concrete_function(x)
    value, slope = tf.function(lambda x: derivatives(traced, x, 1), jit_compile=True)(x)
    tail = 1e-7 if form == "tanh" else 0  # spelled as in tf.nn.gelu, which loses it
    np.testing.assert_allclose(value, reference.derivative(form, x), rtol=2e-5, atol=tail)
    assert reference.ulps(slope, form, x, 1).max() <= 256


def test_dynamic_shapes():
    @tf.function(jit_compile=True, input_signature=[tf.TensorSpec([None])])
    def step(x):
        kept = tf.boolean_mask(x, x < 1)
        return tf.reduce_sum(tf_gelu.gelu(kept))

    for size in (5, 9):
        x = normal(size).numpy()
        np.testing.assert_allclose(step(x), reference.derivative("none", x[x < 1]).sum(), rtol=1e-5)


@pytest.mark.parametrize("function", [tf_gelu.geglu, tf_gelu.bias_gelu])
def test_fused_ops_agree_with_their_kernels(function, form):
    def step(a, b):
        with tf.GradientTape() as tape:
            tape.watch([a, b])
            y = function(a, b, form)
        return y, *tape.gradient(y, [a, b])

    a, b = normal(4, 3), normal(4, 3, seed=1)
    b = b[0] if function is tf_gelu.bias_gelu else b
    unknown = [tf.TensorSpec(None)] * 2
    compiled = tf.function(step, jit_compile=True, input_signature=unknown)(a, b)
    for got, expected in zip(compiled, step(a, b), strict=True):
        np.testing.assert_allclose(got, expected, rtol=2e-5, atol=1e-6)


def test_keras_trains_as_with_stock_gelu():
    def train(activation):
        tf.keras.utils.set_random_seed(0)
        model = tf.keras.Sequential([tf.keras.layers.Dense(4, activation)])
        model.compile("sgd", "mse", jit_compile=True)
        model.fit(normal(64, 4), normal(64, 4, seed=1), epochs=3, verbose=0, shuffle=False)
        assert model.jit_compile
        return model.get_weights()[0]

    np.testing.assert_allclose(train(tf_gelu.gelu), train("gelu"), atol=1e-5)


def test_auto_clustering_and_a_late_import():
    python(
        """
        import numpy as np, tensorflow as tf
        tf.function(tf.tanh, jit_compile=True)(1.0)
        import tf_gelu
        from tests import helpers
        from verify import reference

        x = reference.inputs("float32")
        for form in reference.FORMS:
            step = tf.function(lambda x: helpers.gelu_derivatives(x, form, 1))
            with tf_gelu.count_kernels() as counts:
                for _ in range(3):  # XLA compiles a cluster once it has run
                    results = step(tf.constant(x))
            ran = helpers.executed_ops(lambda: step(tf.constant(x)))
            assert not counts and ran["_XlaRun"] == 1, (counts, ran)
            for order, got in enumerate(results):
                assert reference.ulps(got, form, x, order).max() <= 256
        """,
        TF_XLA_FLAGS="--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit",
    )


@pytest.mark.kernels
def test_the_cpu_keeps_its_kernels_when_only_gpus_are_clustered():
    tf.config.optimizer.set_jit(True)
    try:
        with tf.device("CPU"):
            step = tf.function(lambda x: gelu_derivatives(x, "none", 1))
            with tf_gelu.count_kernels() as counts:
                step(normal(3))
    finally:
        tf.config.optimizer.set_jit(False)
    assert counts == {"Gelu": 1, "GeluGrad": 1}


def test_flags_that_turn_auto_clustering_off_are_read_as_off(has_kernels):
    python(
        """
        import tensorflow as tf, tf_gelu
        traced = tf.function(tf_gelu.gelu).get_concrete_function(tf.TensorSpec([3]))
        assert "Erfc" in [op.type for op in traced.graph.get_operations()]  # as TFLite needs it
        """,
        TF_XLA_FLAGS="--tf_xla_auto_jit=-1",
    )
    python(
        f"""
        import tensorflow as tf, tf_gelu
        with tf.device("CPU"), tf_gelu.count_kernels() as counts:
            tf.function(tf_gelu.gelu)(tf.ones([3]))
        assert bool(counts) == {has_kernels}
        """,
        TF_XLA_FLAGS="--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit=false",
    )

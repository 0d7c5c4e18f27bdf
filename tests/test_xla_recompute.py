"""Under XLA the backward pass computes GELU's output again, and all else works as before."""

import functools
import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tf_gelu
from tests.helpers import MEASURES_PEAKS, normal, python
from tf_gelu._formulas import choose

pytestmark = pytest.mark.usefixtures("device")
X, W, B = normal(6, 4, scale=1), normal(4, 4, seed=1, scale=0.5), normal(4, seed=2)


def dropout(y):
    return tf.nn.experimental.stateless_dropout(y, 0.25, [1, 2])


def normalized(y):
    return tf.nn.batch_normalization(y, *tf.nn.moments(y, [0]), B, B, 0.1)


# Each is a block, given a GELU and the weights.
BLOCKS = {
    "plain": lambda gelu, x, w: gelu(x @ w + B) @ w,
    "reshaped": lambda gelu, x, w: tf.tensordot(gelu(tf.reshape(x, [2, 3, 4])), w, 1),
    "gated": lambda gelu, x, w: (gelu(x @ w) * tf.sin(x)) @ w,
    "dropout": lambda gelu, x, w: dropout(gelu(x @ w) * tf.sin(x)) @ w,
    "normalized": lambda gelu, x, w: normalized(gelu(x @ w)) @ w,
    "two readers": lambda gelu, x, w: x + (y := gelu(x)) @ w[:, :1] + tf.sin(y @ w[:, 3:]),
}


def later_layers(h):
    for _ in range(8):
        h = tf.sin(h) @ W
    return h


def gradients(block, gelu, x, w):
    with tf.GradientTape() as tape:
        tape.watch([x, w])
        loss = tf.reduce_sum(tf.sin(tf.cast(block(gelu, x, w), tf.float32)))
    return tape.gradient(loss, [x, w], unconnected_gradients="zero")


def compiled(function):
    return tf.function(function, jit_compile=True, autograph=False)


def assert_as_stock(program, *arguments):
    ours, stock = (compiled(program)(gelu, *arguments) for gelu in (tf_gelu.gelu, tf.nn.gelu))
    for got, expected in zip(*map(tf.nest.flatten, (ours, stock)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def forward_tags(step):
    graph = compiled(step).get_concrete_function(tf_gelu.gelu, X, W).graph
    tags = (op for op in graph.get_operations() if op.type == "IdentityN")
    return [op for op in tags if not op.get_attr("_tf_gelu_op").endswith(b"Grad")]


@pytest.mark.parametrize("name", BLOCKS)
def test_the_gradients_are_stocks_and_do_not_read_the_first_output(name):
    def step(gelu, x, w):
        return gradients(lambda *xs: later_layers(BLOCKS[name](*xs)), gelu, x, w)

    assert_as_stock(step, X, W)
    first, *copies = forward_tags(step)
    readers = {op.name for op in first.outputs[0].consumers() if op.type != "Shape"}
    assert copies
    assert not [reader for reader in readers if "gradient" in reader]


@pytest.mark.parametrize(
    "block",
    [
        lambda gelu, x, w: gelu(x) @ W,  # a frozen layer
        lambda gelu, x, w: tf.sin(gelu(x @ w)),  # the backward pass starts with y
    ],
)
def test_nothing_is_recomputed_where_it_would_free_nothing(block):
    def step(gelu, x, w):
        return gradients(block, gelu, x, w + 0)

    assert_as_stock(step, X, W)
    assert len(forward_tags(step)) == 1


def test_an_output_that_the_upstream_gradient_needs():
    def block(gelu, x, w):
        return tf.sin(y := gelu(x)) + y @ w

    assert_as_stock(lambda gelu, x, w: gradients(block, gelu, x, w + 0), X, W)


def test_a_weight_gradient_does_not_wait_for_state_that_comes_after_it():
    def step(gelu, x, w):
        y = gelu(x)
        dw, dy = tf.gradients(tf.sin(y @ w), [w, y])
        return dw, tf.gradients(y, x, dy * tf.random.uniform([]))

    assert len(forward_tags(step)) == 1


def test_two_gelus_that_gate_each_other_make_no_cycle():
    def block(gelu, x, w):
        return (gelu(x @ w) * gelu(tf.cos(x))) @ w

    assert_as_stock(lambda gelu, x, w: gradients(block, gelu, x, w), X, W)


def penalty(name, gelu, x, w):
    return sum(tf.reduce_sum(g * g) for g in gradients(BLOCKS[name], gelu, x, w))


@pytest.mark.parametrize("name", ["plain", "gated"])
@pytest.mark.parametrize("how", ["tape", "tf.gradients", "forward mode", "vectorized", "jacobian"])
def test_derivatives_of_a_step(name, how):
    def program(gelu, x, w):
        if how == "tape":
            return gradients(lambda *operands: penalty(name, *operands) / 100, gelu, x, w)
        if how == "tf.gradients":
            return tf.gradients(penalty(name, gelu, x, w), [x, w])
        if how == "forward mode":
            with tf.autodiff.ForwardAccumulator(w, w) as accumulator:
                result = gradients(BLOCKS[name], gelu, x, w)
            return accumulator.jvp(result)
        if how == "vectorized":
            return tf.vectorized_map(
                lambda row: gradients(BLOCKS[name], gelu, row, w),
                x[:, None],
                fallback_to_while_loop=False,
            )
        with tf.GradientTape() as tape:
            tape.watch(w)
            _, dw = gradients(BLOCKS[name], gelu, x, w)
        return tape.jacobian(dw, w)

    assert_as_stock(program, X, W)


def test_a_size_that_is_known_only_at_run_time():
    def block(gelu, x, w):
        return gelu(tf.boolean_mask(x, x[:, 0] > 0) @ w) @ w

    assert_as_stock(lambda gelu, x, w: gradients(block, gelu, x, w)[1], X, W)


@pytest.mark.parametrize("name", ["gelu", "geglu"])
def test_a_vector_whose_length_is_known_only_at_run_time(name):
    def block(gelu, x, w):
        x = tf.boolean_mask(x, x > 0)
        return tf_gelu.geglu(x, x) if name == "geglu" and gelu is tf_gelu.gelu else gelu(x) * x

    assert_as_stock(lambda gelu, x, w: gradients(block, gelu, x, w)[0], X, W)


def test_an_input_that_is_captured():
    assert_as_stock(lambda gelu: gradients(BLOCKS["two readers"], gelu, X, W))


def test_the_compile_function_of_tensorflow_1():
    def run(gelu):
        step = functools.partial(gradients, BLOCKS["reshaped"], gelu)
        return tf.function(lambda: tf.xla.experimental.compile(step, [X, W]), autograph=False)()

    np.testing.assert_allclose(run(tf_gelu.gelu)[1], run(tf.nn.gelu)[1], atol=1e-5)


def test_an_empty_batch():
    dx, dw = compiled(gradients)(BLOCKS["plain"], tf_gelu.gelu, X[:0], W)
    assert dx.shape == (0, 4)
    np.testing.assert_array_equal(dw, 0)


def test_loss_scaling_skips_a_step_that_overflows():
    dense = [tf.keras.layers.Dense(4, f, dtype="mixed_float16") for f in (tf_gelu.gelu, None)]
    model = tf.keras.Sequential([tf.keras.Input((4,)), *dense])
    optimizer = tf.keras.optimizers.LossScaleOptimizer(tf.keras.optimizers.SGD(), 2.0**20)
    model.compile(optimizer, "mse", jit_compile=True)
    before = model.get_weights()[0]
    model.fit(X, X, verbose=0)
    np.testing.assert_array_equal(model.get_weights()[0], before)
    losses = model.fit(X, X, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_a_graph_that_was_traced_under_xla_runs_without_it():
    step = tf.function(lambda x, w: gradients(BLOCKS["gated"], tf_gelu.gelu, x, w))
    expected = compiled(lambda x, w: step(x, w))(X, W)
    np.testing.assert_allclose(step(X, W)[1], expected[1], rtol=1e-4)
    assert step.experimental_get_tracing_count() == 1


def test_a_saved_step_runs_and_trains_without_tf_gelu(tmp_path):
    def traced(gelu):
        def step(x, w):
            narrow = (tf.cast(operand, tf.float16) for operand in (x, w))
            _, dw = gradients(BLOCKS["two readers"], gelu, *narrow)
            return penalty("gated", gelu, x, w) + tf.reduce_sum(tf.cast(dw, tf.float32))

        return compiled(step).get_concrete_function(X, W)

    module = tf.Module()
    module.ours, module.stock = traced(tf_gelu.gelu), traced(tf.nn.gelu)
    module.x, module.w = tf.Variable(X), tf.Variable(W)
    tf.saved_model.save(module, str(tmp_path), signatures={})
    python(
        """
        import sys, numpy as np, tensorflow as tf
        model, results = tf.saved_model.load(sys.argv[1]), []
        for step in model.ours, model.stock:
            with tf.GradientTape() as tape:
                loss = step(model.x + 0, model.w + 0)
            results.append(np.append(loss, tape.gradient(loss, model.w)))
        np.testing.assert_allclose(*results, rtol=0, atol=1e-3 * np.abs(results[1]).max())
        """,
        tmp_path,
    )


def test_the_peak_is_below_that_of_relu():
    python(
        """
        from benchmarks import blocks, steps
        from tests.helpers import tensor_peaks
        for gated, limit in (False, 0.8), (True, 0.9):
            steps.MODELS["test"] = lambda: blocks.blocks(4096, 32, 256, 6, gated)
            work = {who: steps.step(who, "xla", "test", "float32") for who in ("ours", "relu")}
            peaks = tensor_peaks(work)
            assert peaks["ours"] <= limit * peaks["relu"], peaks
        """,
        **MEASURES_PEAKS,
    )


@pytest.mark.parametrize("loss", [lambda out: out, tf.square])
@pytest.mark.parametrize("stop", [False, True])
def test_the_output_can_be_differentiated_after_the_gradient_was_traced(loss, stop):
    def program(gelu, x, w):
        y = gelu(x)
        dw = tf.gradients(loss(y @ w), [x, w])[1]
        return tf.gradients(dw**2, [x, y], stop_gradients=[y] * stop, unconnected_gradients="zero")

    assert_as_stock(program, tf.ones([4, 4]), tf.ones([4, 4]))


@tf.RegisterGradient("Tripled")
def tripled(op, upstream):
    return 3 * upstream


@pytest.mark.parametrize("outer_tape", [False, True])
def test_an_overridden_gradient_of_a_cheap_op_counts_in_second_derivatives(outer_tape):
    def block(gelu, x, w):
        y = gelu(x @ w)
        with y.graph.gradient_override_map({"Identity": "Tripled"}):
            y = tf.identity(y)
        return y @ w

    def second(gelu):
        def first(_, x, w):
            return gradients(block, gelu, x, w)[1] / 100

        if outer_tape:
            return gradients(compiled(first), None, X, W)
        return compiled(gradients)(first, None, X, W)

    np.testing.assert_allclose(second(tf_gelu.gelu)[0], second(tf.nn.gelu)[0], atol=1e-5)


@pytest.mark.parametrize("gated", [False, True])
def test_a_split_projection_recomputes_only_what_its_gate_reads(gated):
    def block(gelu, x, w):
        value, gate = tf.split(x @ tf.concat([w, -w], 1), 2, 1)
        return (gelu(gate) * value if gated else gelu(gate)) @ w + value

    with tf_gelu.explain(quiet=True) as explanation:
        assert_as_stock(lambda gelu, x, w: gradients(block, gelu, x, w), X, W)
    (row,) = (row for row in explanation.rows if row.ran == "XLA")
    assert row.freed_bytes == (X.numpy().nbytes if gated else None)


@pytest.mark.parametrize("gate", [lambda gelu, b: 1, lambda gelu, b: b, lambda gelu, b: gelu(b)])
def test_a_split_projection_before_a_normalization_makes_no_cycle(gate):
    def block(gelu, x, w):
        a, b = tf.split(x @ tf.concat([w, tf.sin(w)], 1), 2, 1)
        return later_layers(normalized(gelu(a) * gate(gelu, b)) @ w)

    assert_as_stock(functools.partial(gradients, block), X, W)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_op_stands_between_a_16_bit_output_and_its_cast_to_float32(dtype):
    """XLA would drop the two casts, and store the output at twice the size."""

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            wide = tf.cast(tf_gelu.gelu(x), tf.float32)
            loss = tf.reduce_sum(normalized(wide) * X)
        return wide, tape.gradient(loss, x)

    x = tf.cast(X, dtype)
    graph = compiled(step).get_concrete_function(x).graph
    (cast,) = (op for op in graph.get_operations() if op.name == "Cast")
    assert cast.inputs[0].op.type == "Maximum"
    expected = compiled(tf_gelu.gelu)(x)
    np.testing.assert_array_equal(tf.cast(compiled(step)(x)[0], dtype), expected)


def test_names_decide_nothing():
    def step(gelu, x, w):
        with tf.name_scope("gradients"):
            loss = tf.sin(gelu(x @ w) @ w)
        return tf.gradients(loss, w, name="backprop")

    assert len(forward_tags(step)) == 2


def test_a_tape_within_a_loop_keeps_its_saving():
    def accumulate(gelu, x, w):
        def body(total):
            return [total + gradients(BLOCKS["plain"], gelu, x, w + total / 9)[1]]

        return tf.while_loop(lambda _: True, body, [0 * w], maximum_iterations=2)

    with tf_gelu.explain(quiet=True) as explanation:
        assert_as_stock(accumulate, X, W / 2)
    assert [row.recomputed for row in explanation.rows if row.ran == "XLA"] == [True]


def twice(block, x):
    return tf.while_loop(lambda *_: True, lambda h: (block(h),), (x,), maximum_iterations=2)[0]


@pytest.mark.parametrize(
    ("rows", "around"),
    [
        (4, lambda block, x: tf.cond(x[0, 0] > 0, lambda: block(x), lambda: x)),
        (
            4,
            lambda block, x: tf.switch_case(
                tf.cast(x[0, 0], "int32"), [lambda: x, lambda: block(x)]
            ),
        ),
        (None, twice),
        (None, lambda block, x: tf.scan(lambda h, _: block(h), tf.zeros(2), x)[-1]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_gradient_penalty_through_control_flow(rows, around, dtype):
    def run(gelu):
        def penalty(x, w):
            out = around(lambda h: gelu(h @ w) * 0.5 @ w, x)
            return tf.gradients(tf.gradients(out**2, x)[0] ** 2, w)[0]

        signature = [tf.TensorSpec([rows, 4], dtype), tf.TensorSpec([4, 4], dtype)]
        step = tf.function(penalty, signature, jit_compile=True, autograph=False)
        return step(tf.ones([4, 4], dtype), tf.ones([4, 4], dtype) / 3)

    rtol = 1e-5 if dtype == "float32" else 1e-2
    np.testing.assert_allclose(run(tf_gelu.gelu), run(tf.nn.gelu), rtol=rtol)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_model_that_masks_its_rows_trains(policy):
    keras = tf.keras

    def losses(gelu):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Lambda(lambda x: tf.boolean_mask(x, x[:, 0] > 0), (4,))]
        for _ in range(2):
            layers += [keras.layers.Dense(8, gelu, dtype=policy)]
            layers += [keras.layers.LayerNormalization(dtype=policy)] * (policy == "float32")
        model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1, dtype=policy)])
        model.compile("sgd", lambda _, out: tf.reduce_sum(out**2) / 9, jit_compile=True)
        return model.fit(X, X, epochs=2, shuffle=False, verbose=0).history["loss"]

    np.testing.assert_allclose(losses(tf_gelu.gelu), losses(tf.nn.gelu), rtol=0.05)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_jacobian_of_a_compiled_function_of_any_rows(dtype):
    def jacobian(gelu):
        x, w = tf.cast(X, dtype), tf.Variable(tf.cast(W, dtype))
        function = compiled(lambda x: gelu(x @ w) * 2 @ w)
        with tf.GradientTape() as tape:
            y = function.get_concrete_function(tf.TensorSpec([None, 4], dtype))(x)
        return tape.jacobian(y, w)

    np.testing.assert_allclose(jacobian(tf_gelu.gelu), jacobian(tf.nn.gelu), atol=0.02)


def test_a_debuggers_checks_do_not_stay_in_the_shared_formulas():
    choose._for_xla.cache_clear()
    tf.debugging.enable_check_numerics()
    try:
        compiled(lambda x: tf_gelu.gelu(x)).get_concrete_function(X)
    finally:
        tf.debugging.disable_check_numerics()
    assert_as_stock(lambda gelu, x: gelu(x), X)


def test_no_graph_is_kept_alive():
    def traced_graph():
        with tf.Graph().as_default() as graph:
            x = tf.ones([4, 4], tf.bfloat16)
            compiled(lambda x: gradients(BLOCKS["gated"], tf_gelu.gelu, x, x))(x)
        return weakref.ref(graph)

    graphs = [traced_graph() for _ in range(3)]
    gc.collect()
    assert [graph() for graph in graphs] == [None] * 3


@pytest.mark.kernels
def test_the_gradient_of_a_raw_op_gets_the_error_of_xla():
    step = compiled(functools.partial(gradients, BLOCKS["plain"]))
    with pytest.raises(
        tf.errors.InvalidArgumentError, match="No registered 'Gelu' OpKernel for XLA"
    ):
        step(lambda x: tf_gelu.raw_ops.Gelu(features=x), X, W)


def test_dtensors():
    python(
        """
        import warnings, numpy as np, tensorflow as tf, tf_gelu
        from tensorflow.experimental import dtensor

        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
        mesh = dtensor.create_mesh([("rows", 2)], device_type="CPU")
        whole = dtensor.Layout.replicated(mesh, 2)
        by_rows = dtensor.Layout(["rows", "unsharded"], mesh)

        def step(gelu, x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                out = gelu(x) @ x
            return tape.gradient(out, x)

        warnings.filterwarnings("error", "tf_gelu")
        x = dtensor.call_with_layout(tf.ones, by_rows, [2, 2])
        y = tf_gelu.gelu(x)
        assert dtensor.fetch_layout(y) == by_rows
        np.testing.assert_allclose(dtensor.relayout(y, whole), 0.8413447, rtol=1e-6)
        x = dtensor.relayout(x, whole)
        with dtensor.default_mesh(mesh):
            for run in step, tf.function(step), tf.function(step, jit_compile=True):
                np.testing.assert_allclose(run(tf_gelu.gelu, x), 3.8493204, rtol=1e-6)
        """,
        CUDA_VISIBLE_DEVICES="",
    )

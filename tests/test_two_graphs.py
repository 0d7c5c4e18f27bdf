"""A cond, a loop or a function under an eager tape stores a GELU's input, and not its output."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf

import tf_gelu
from tests.helpers import MEASURES_PEAKS, collected_graphs, copies_that_run_first, normal, python
from tests.test_xla_recompute import BLOCKS as DENSE_BLOCKS
from tests.test_xla_recompute import W, X
from verify import reference

pytestmark = pytest.mark.usefixtures("device")

# Each is a block, given a GELU and the weights. Their gradients read y's shape in various ways.
BLOCKS = {name: DENSE_BLOCKS[name] for name in ("plain", "gated", "dropout")} | {
    "reshaped": lambda gelu, x, w: tf.reshape(gelu(x @ w), [-1, 2, 4]) @ w,
    "any rows": lambda gelu, x, w: tf.reshape(gelu(tf.sin(x)[:, None]), tf.shape(x)) @ w,
    "convolution": lambda gelu, x, w: tf.nn.conv1d(gelu(tf.sin(x[None])), w[None], 1, "SAME"),
    "cast": lambda gelu, x, w: tf.cast(
        tf.einsum("rc,cd->rd", tf.cast(gelu(x @ w), "float64"), tf.cast(w, "float64")), x.dtype
    ),
}


def in_cond(block):
    return lambda x, w: tf.cond(w[0, 0] < 99, lambda: block(x, w), lambda: x)


def in_loop(block):
    return lambda x, w: tf.while_loop(
        lambda *_: True, lambda x, w: (tf.sin(block(x, w)), w), (x, w), maximum_iterations=2
    )[0]


def in_function(block):
    return tf.function(block, autograph=False)


def gradients(function, x, w, **options):
    with tf.GradientTape(**options) as tape:
        tape.watch([x, w])
        loss = tf.reduce_sum(tf.sin(function(x, w)))
    return tape.gradient(loss, [x, w])


def traced(function, rows=6, **options):
    signature = [tf.TensorSpec([rows, 4]), tf.TensorSpec([4, 4])]
    return tf.function(function, signature, autograph=False, **options)


# Each gives the gradients of a block.
STEPS = {
    "cond": lambda block, **how: traced(lambda *xs: gradients(in_cond(block), *xs), **how)(X, W),
    "loop": lambda block, **how: traced(lambda *xs: gradients(in_loop(block), *xs), **how)(X, W),
    "eager tape": lambda block, **how: gradients(traced(block, **how), X, W),
}


def compare(step, block, **how):
    """Checks the results against stock's, and returns how often each kernel ran for ours."""

    def run(gelu):
        return step(lambda x, w: tf.reshape(block(gelu, x, w), [x.shape[0] or -1, 4]), **how)

    with tf_gelu.count_kernels() as counts:
        ours = run(tf_gelu.gelu)
    for got, expected in zip(ours, run(tf.nn.gelu), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=3e-5 * np.abs(expected).max())
    return counts


def forward_runs_per_gradient(counts):
    gradients = sum(count for op, count in counts.items() if op.endswith("Grad"))
    return counts.total() / gradients - 1


@pytest.mark.kernels
@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("step", STEPS)
def test_the_output_is_recomputed(step, name):
    assert forward_runs_per_gradient(compare(STEPS[step], BLOCKS[name], rows=None)) == 2


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["plain", "convolution"])
@pytest.mark.parametrize("step", STEPS)
def test_the_backward_pass_goes_on_after_the_copy(step, name):
    with collected_graphs() as functions:
        STEPS[step](lambda x, w: tf.reshape(BLOCKS[name](tf_gelu.gelu, x, w), [-1, 4]), rows=None)
    assert copies_that_run_first(functions[-1]) == 1


def recomputed(action):
    with tf_gelu.explain(quiet=True) as explanation:
        action()
    return {row.recomputed for row in explanation.rows if row.ran != "not ours"}


@pytest.mark.parametrize(("name", "rows"), [("any rows", None), ("dropout", 6)])
@pytest.mark.parametrize("step", STEPS)
def test_under_xla(step, name, rows):
    how = {"rows": rows, "jit_compile": True}
    assert recomputed(lambda: compare(STEPS[step], BLOCKS[name], **how)) == {True}


def test_a_function_in_a_loop_under_xla():
    def step(block):
        return STEPS["loop"](in_function(block), jit_compile=True)

    assert recomputed(lambda: compare(step, BLOCKS["reshaped"])) == {True}


def test_a_loop_that_is_compiled_after_it_was_traced():
    def step(block):
        concrete = traced(lambda x, w: gradients(in_loop(block), x, w)).get_concrete_function()
        return traced(lambda x, w: concrete(x, w), jit_compile=True)(X, W)

    compare(step, lambda gelu, x, w: tf.reshape(gelu(x @ w), [tf.shape(x)[0] // 2, 2, 4]) @ w)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("rows", [6, None])
def test_a_function_stores_one_wide_tensor_per_gelu(rows, jit_compile, persistent):
    wide = normal(4, 9)
    function = traced(
        lambda x, w: tf_gelu.gelu(x @ wide) * 2 @ (tf.transpose(wide) @ w),
        rows,
        jit_compile=jit_compile,
    )
    gradients(function, X, W, persistent=persistent)
    stored = function.get_concrete_function().graph.outputs
    assert [y.op.type for y in stored if y.shape.as_list() == [rows, 9]] == ["MatMul"]


@pytest.mark.parametrize(
    ("around", "store"), [(in_cond, "OptionalFromValue"), (in_loop, "TensorListPushBack")]
)
def test_a_cond_or_a_loop_stores_one_wide_tensor_per_gelu(around, store):
    wide, outputs = normal(4, 9), []

    def block(x, w):
        outputs.append(tf_gelu.gelu(x @ wide))
        return outputs[-1] @ (tf.transpose(wide) @ w)

    traced(lambda x, w: gradients(around(block), x, w), rows=None).get_concrete_function()
    stored = [op.inputs[-1] for op in outputs[-1].graph.get_operations() if op.type == store]
    assert [y.op.type for y in stored if y.shape.as_list() == [None, 9]] == ["MatMul"]


@pytest.mark.kernels
@pytest.mark.parametrize(
    "nest",
    [
        lambda block: in_loop(in_cond(block)),
        lambda block: in_cond(in_loop(block)),
        lambda block: in_function(block),
    ],
)
def test_nested_graphs(nest):
    counts = compare(lambda block: STEPS["eager tape"](nest(block), rows=None), BLOCKS["plain"])
    assert forward_runs_per_gradient(counts) == 2


@pytest.mark.kernels
def test_a_function_that_is_inlined_keeps_the_gradient_of_its_gate():
    def step(block):
        return traced(lambda x, w: gradients(in_function(block), x, w))(X, W)

    assert compare(step, BLOCKS["gated"]) == {"Geglu": 2, "GegluGrad": 1}


@pytest.mark.parametrize("around", [in_cond, in_loop, lambda block: block])
def test_second_derivatives_under_a_persistent_tape(around):
    def step(block):
        function = traced(around(block), rows=None)

        def penalty(x, w):
            return tf.reduce_sum(gradients(function, x, w, persistent=True)[1]) / 10

        return gradients(penalty, X, W)

    compare(step, BLOCKS["gated"])


@tf.custom_gradient
def differentiated_again(y):
    return tf.sin(y), lambda upstream: tf.gradients(tf.sin(y), y, upstream)


@tf.RegisterGradient("SquareByDefinition")
def square_by_definition(op, upstream):
    return tf.gradients(op.inputs[0] ** 2, op.inputs[0], upstream)


def square_with_another_gradient(y):
    with y.graph.gradient_override_map({"Square": "SquareByDefinition"}):
        return tf.square(y)


@pytest.mark.parametrize(
    "after", [differentiated_again, tf.recompute_grad(tf.sin), square_with_another_gradient]
)
def test_a_gradient_that_is_taken_with_respect_to_the_output(after):
    compare(STEPS["eager tape"], lambda gelu, x, w: after(gelu(x @ w)) @ w)


def test_a_custom_gradient_that_closes_over_the_output():
    def block(gelu, x, w):
        @tf.custom_gradient
        def layer(x, w):
            y = gelu(tf.sin(x))
            return y @ w, lambda upstream: tf.gradients(y @ w, [y, w], upstream)

        return layer(x, w)

    compare(STEPS["eager tape"], block)


@pytest.mark.kernels
@pytest.mark.parametrize("step", STEPS)
def test_it_can_be_switched_off(step, monkeypatch):
    monkeypatch.setenv("TF_GELU_DISABLE", "recompute")
    assert forward_runs_per_gradient(compare(STEPS[step], BLOCKS["plain"])) == 1


@pytest.mark.kernels
def test_an_output_that_is_returned_is_not_recomputed():
    def step(block):
        return gradients(
            lambda x, w: tf.add(*traced(lambda x, w: (y := block(x, w), y @ w))(x, w)), X, W
        )

    assert forward_runs_per_gradient(compare(step, lambda gelu, x, w: gelu(x @ w))) == 1


@pytest.mark.kernels
@pytest.mark.parametrize(
    "block",
    [
        DENSE_BLOCKS["normalized"],
        lambda gelu, x, w: (y := gelu(x @ w)) @ w + y @ (2 * w),
        lambda gelu, x, w: tf.where(x > 0, gelu(x @ w), tf.sin(x)) @ w,  # it would store sin(x)
        lambda gelu, x, w: gelu(x) @ w,  # the caller may write into x
    ],
)
def test_any_other_pattern_stores_the_output(block):
    assert forward_runs_per_gradient(compare(STEPS["eager tape"], block)) == 1


@pytest.mark.parametrize("step", STEPS)
def test_a_frozen_backbone(step):
    compare(STEPS[step], lambda gelu, x, w: tf.stop_gradient(gelu(x @ w)) @ w + x)


def test_threads_that_differentiate_one_function_at_once():
    def network(gelu, x, w):
        for _ in range(6):
            x = gelu(x @ w) @ w
        return x

    def step(block):
        function = traced(block)
        function(X, W)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            return [dw for _, dw in pool.map(lambda _: gradients(function, X, W), range(4))]

    compare(step, network)


def test_a_write_in_place_after_the_forward_pass():
    def block(gelu, a, w):
        out = gelu(x := tf.sin(a)) @ w
        with tf.control_dependencies([out]):
            changed = tf.raw_ops.InplaceAdd(x=x, i=[0], v=tf.ones([1, 4]))
        return out + 0 * tf.stop_gradient(changed)

    compare(lambda block: STEPS["eager tape"](block)[1:], block)


def test_a_long_chain_of_cheap_ops():
    def block(gelu, h, w):
        for _ in range(170):
            h -= 0.01 * gelu(h @ w)
        return h

    compare(STEPS["eager tape"], block)


@pytest.mark.parametrize("caller", ["function", "eager tape"])
def test_a_compiled_layer_in_a_plain_step_has_the_bound_of_xla_and_stores_one_tensor(caller):
    x = tf.cast(tf.linspace(-7.0, -1.5, 200), tf.bfloat16)
    layer = tf.function(lambda x: tf_gelu.gelu(-x, "tanh"), jit_compile=True, autograph=False)
    concrete = layer.get_concrete_function(x)

    def derivative(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = concrete(-x)
        return tape.gradient(y, x)

    got = tf.function(derivative, autograph=False)(x) if caller == "function" else derivative(x)
    assert reference.ulps(got, "tanh", x.numpy(), 1).max() <= 1
    assert [y.op.type for y in concrete.graph.outputs[1:]] == ["Neg"]


@pytest.mark.kernels
def test_many_wide_heads_on_a_narrow_gelu_need_no_more_memory_than_with_stock():
    python(
        """
        import functools, tensorflow as tf, tf_gelu
        from tests.helpers import normal, step_of, fits_stocks_peak

        x, heads = normal(1024, 16), [normal(16, 1024, seed=i) for i in range(16)]
        loss = functools.partial(tf.nn.sparse_softmax_cross_entropy_with_logits, [0] * 1024)

        def step(gelu):
            def network(x):
                y = gelu(tf.sin(x))
                return sum(loss(y @ w) for w in heads)

            return functools.partial(step_of(tf.function(network, autograph=False), *heads), x)

        assert fits_stocks_peak(step)
        """,
        **MEASURES_PEAKS,
    )

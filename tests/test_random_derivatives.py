"""Random programs have the same derivatives as with stock GELU, and need no more memory.

They nest every kind of control flow and of function, and are differentiated up to three times, by
tapes and by `tf.gradients`, with respect to their inputs and their inner tensors.
"""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import random

import numpy as np
import pytest
import tensorflow as tf

import tf_gelu
from tests.helpers import MEASURES_PEAKS, normal, python
from tests.test_random_graphs import stock_gelu

FIRST_SEED = int(os.getenv("TF_GELU_TEST_FIRST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.getenv("TF_GELU_TEST_SEEDS", "5")))
ROWS, WIDTH = 3, 4


def in_stock_ops(x, form):
    """`tf.nn.gelu` has a float32 constant, whose error a third derivative can multiply by 1,000."""
    return 0.5 * x * tf.math.erfc(-x * 0.5**0.5) if form == "none" else stock_gelu(x, form)


def function(python_function, signature=None, **options):
    return tf.function(python_function, signature, autograph=False, **options)


def loop(block, h):
    return tf.while_loop(lambda *_: True, lambda h: (block(h),), (h,), maximum_iterations=2)[0]


# Each applies a block to h, and keeps the shape of h.
NESTINGS = {
    "cond": lambda block, h: tf.cond(h[0, 0] < 99, lambda: block(h), lambda: h),
    "case": lambda block, h: tf.switch_case(
        tf.cast(h[0, 0] < 99, tf.int32), [lambda: h, lambda: block(h), lambda: tf.sin(h)]
    ),
    "loop": loop,
    "scan": lambda block, h: tf.scan(lambda h, _: block(h), tf.zeros(2), h)[-1],
    "map": lambda block, h: tf.reduce_mean(tf.map_fn(block, tf.stack([h, -h])), 0),
    "function": lambda block, h: function(block)(h),
    "compiled": lambda block, h: function(block, jit_compile=True)(h),
}


class Program:
    """Builds the same random program from the same seed, with either GELU."""

    def __init__(self, gelu, seed, weights, levels, may_mask):
        self.gelu, self.random, self.weights = gelu, random.Random(seed), weights
        self.levels = levels  # of nesting that may still follow
        # XLA aborts on a run-time size that leaves a compiled function twice, as stored ones may.
        self.may_mask = may_mask
        self.inner = []  # the tensors of this graph that a derivative may be taken for

    def block(self, h):
        steps = [self.feed_forward] * 3 + [self.inner_step] + [self.masked] * self.may_mask
        steps += [self.nested] * (0, 3, 6)[self.levels]
        for step in self.random.choices(steps, k=1 + (self.levels > 0 and self.maybe(0.3))):
            h = tf.ensure_shape(step(h), h.shape)
        return h

    def maybe(self, probability):
        return self.random.random() < probability

    def feed_forward(self, h):
        x, value = h @ self.weights if self.maybe(0.8) else h, tf.cos(h)
        if self.maybe(0.2):  # one projection for both parts of a GeGLU
            x, value = tf.split(h @ tf.concat([self.weights, tf.sin(self.weights)], 1), 2, 1)
        y = self.gelu(x, self.random.choice(["none", "tanh", "quick"]))
        self.inner += [x, y]
        cheap_ops = [
            lambda y: y * 0.5,
            lambda y: tf.cast(tf.cast(y, tf.float64) ** 2, y.dtype),
            lambda y: tf.stop_gradient(y) if self.maybe(0.3) else tf.identity(y),
            lambda y: y * value,
            lambda y: y * self.gelu(value, "none"),
            lambda y: y / (2 + self.weights[0]),
            lambda y: tf.where(tf.equal(tf.range(WIDTH) % 2, 0), y, 0),
            lambda y: y - tf.reduce_mean(y, 1, keepdims=True),
            lambda y: tf.reshape(tf.reshape(y, [-1, 2]), tf.shape(h)),
            lambda y: tf.transpose(tf.squeeze(tf.expand_dims(tf.transpose(y), 0), 0)),
            lambda y: tf.nn.batch_normalization(y, *tf.nn.moments(y, [1], keepdims=True), 0, 1, 1),
        ]
        for op in self.random.choices(cheap_ops, k=self.random.choice([0, 0, 1, 1, 2, 3])):
            self.inner.append(y := op(y))
        readers = [
            lambda: y @ self.weights,
            lambda: y @ tf.sin(self.weights),
            lambda: tf.einsum("rc,dc->rd", y, self.weights),
            lambda: tf.squeeze(tf.expand_dims(y, 0) @ self.weights[None], 0),
        ]
        count = self.random.choice([1, 1, 1, 2, 5])
        readers += [lambda: tf.sin(y)] * (count > 1)
        return sum(reader() for reader in self.random.choices(readers, k=count)) / count

    def masked(self, h):
        """The number of rows is known only at run time."""
        rows = tf.boolean_mask(h, tf.range(tf.shape(h)[0]) != tf.cast(h[0, 0] < 99, tf.int32))
        return h + tf.reduce_sum(self.feed_forward(rows), 0) / 2

    def inner_step(self, h):
        """A tape of its own, as in a loop that accumulates gradients."""
        with tf.GradientTape() as tape:
            tape.watch([h, self.weights])
            loss = tf.reduce_sum(tf.sin(self.feed_forward(h)))
        dh, dw = tape.gradient(loss, [h, self.weights])
        return h + (dh + dw[0]) / 4

    def nested(self, h):
        seed = self.random.random()  # TensorFlow may trace the block more than once
        nesting = self.random.choice(list(NESTINGS))
        may_mask = self.may_mask and nesting != "compiled"

        def block(h):
            return Program(self.gelu, seed, self.weights, self.levels - 1, may_mask).block(h)

        return NESTINGS[nesting](block, h)


def derivatives(choose, order, forward, operands):
    """Differentiates a loss, then a loss on its gradients, and so on. Returns all gradients.

    `forward` gives its result and a list of inner tensors.
    """
    by_tape = [tf.executing_eagerly() or choose.random() < 0.5 for _ in range(order)]
    tapes = [tf.GradientTape() if uses_tape else None for uses_tape in by_tape]
    contexts, results = [contextlib.ExitStack() for _ in tapes], []
    for tape, context in reversed(list(zip(tapes, contexts, strict=True))):
        if tape:
            context.enter_context(tape).watch(operands)
    y, inner = forward(*operands)
    latest = [y]
    for tape, context in zip(tapes, contexts, strict=True):
        loss = sum(tf.reduce_mean(tf.sin(x) * x) for x in latest)
        context.close()
        sources = [*operands, *choose.sample(inner, min(len(inner), 2))]
        if tape:
            gradients = tape.gradient(loss, sources)
        else:
            stops = choose.sample(inner, min(len(inner), choose.choice([0, 0, 1])))
            gradients = tf.gradients(loss, sources, stop_gradients=stops)
        gradients = [None if x is None else tf.convert_to_tensor(x) for x in gradients]
        results += gradients[:2]
        # The sum keeps a size that is known only at run time from leaving the function.
        results += [x if x is None else tf.reduce_sum(tf.sin(x + 1), 0) for x in gradients[2:]]
        latest = [x for x in gradients if x is not None] or latest
    return [y, *results]


def run(gelu, seed, runner, dtype):
    choose = random.Random(seed)
    shapes = [(choose.choice([ROWS, None]), WIDTH), (WIDTH, WIDTH)]
    signature = [tf.TensorSpec(shape, dtype) for shape in shapes]
    operands = [normal(n, WIDTH, dtype=dtype, seed=n, scale=0.5) for n in (ROWS, WIDTH)]
    # Higher derivatives of deep nestings take minutes to trace.
    order, levels = choose.choice(
        [(1, 2), (1, 1), (2, 0), (2, 1), (2, 1), (3, 0)] * 8 + [(2, 2), (3, 1)]
    )
    compiled = runner == "eager tape" and choose.random() < 0.5

    def forward(x, weights):
        program = Program(gelu, seed, weights, levels, may_mask=not compiled)
        return program.block(x), program.inner

    if runner == "eager tape":
        traced = function(lambda *xs: forward(*xs)[0], signature, jit_compile=compiled)
        return derivatives(choose, order, lambda *xs: (traced(*xs), []), operands)
    step = function(
        lambda *xs: derivatives(choose, order, forward, xs), signature, jit_compile=runner == "xla"
    )
    return step(*operands)


def run_on_the_cpu(*case):
    try:
        with tf.device("CPU"):
            return [None if x is None else x.numpy() for x in run(*case)]
    except tf.errors.OpError as error:  # it holds a graph's node, which cannot be pickled
        raise RuntimeError(error.message) from None


@functools.cache
def worker():
    """TensorFlow aborts on some of these programs even with stock GELU, so they run elsewhere."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    return concurrent.futures.ProcessPoolExecutor(1, context)


@pytest.fixture(scope="module", autouse=True)
def worker_is_stopped():
    yield
    worker().shutdown()
    worker.cache_clear()


def in_worker(*case):
    try:
        return worker().submit(run_on_the_cpu, *case).result()
    except concurrent.futures.BrokenExecutor:
        worker.cache_clear()
        raise


@pytest.mark.parametrize("runner", ["function", "xla", "eager tape"])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_derivatives_are_stocks(runner, seed):
    # Under XLA, 16-bit types have barriers of their own.
    dtype, tolerance = ("float16", 0.05) if seed % 5 == 4 else ("float64", 1e-5)
    case = f"{runner} {seed}", runner, dtype
    try:
        stock = in_worker(in_stock_ops, *case)
    except Exception as error:  # TensorFlow cannot differentiate every nesting
        pytest.skip(f"stock fails with {type(error).__name__}")
    ours = in_worker(tf_gelu.gelu, *case)
    assert [x is None for x in ours] == [x is None for x in stock]
    for got, expected in zip(ours, stock, strict=True):
        if expected is not None:
            scale = np.nanmax(np.abs(expected), initial=0.1)
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, strict=True)


def wide_step(gelu, seed):
    """A training step on tensors large enough to weigh, with up to 16 readers of each GELU."""
    choose = random.Random(seed)
    hidden, head = choose.choice([(16, 512), (16, 512), (128, 128), (512, 16)])
    heads, gated = choose.choice([1, 1, 2, 16]), choose.random() < 0.3
    nesting = choose.choice(["none", "cond", "loop", "function", "compiled"])
    runner, rows = choose.choice(["function", "xla", "eager tape"]), choose.choice([512, None])
    shapes = [(16, hidden)] * 2 + [(hidden, head)] * heads
    weights = [tf.Variable(normal(*shape, seed=i, scale=0.1)) for i, shape in enumerate(shapes)]

    def block(h):
        y = gelu(h @ weights[0])
        y = y * (h @ weights[1]) if gated else y
        labels = tf.zeros_like(h[:, 0], tf.int32)
        losses = (
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels, y @ w) for w in weights[2:]
        )
        return h + sum(losses)[:, None] / 100

    def forward(h):
        for _ in range(2):
            h = NESTINGS[nesting](block, h) if nesting in NESTINGS else block(h)
        return h

    def step(forward, h):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(forward(h)))
        return tape.gradient(loss, weights)

    signature, x = [tf.TensorSpec([rows, 16])], normal(512, 16)
    if runner == "eager tape":
        return functools.partial(step, function(forward, signature), x)
    whole = function(lambda h: step(forward, h), signature, jit_compile=runner == "xla")
    return functools.partial(whole, x)


@pytest.mark.kernels
def test_the_peak_is_at_most_stocks():
    python(
        """
        from tests.helpers import fits_stocks_peak
        from tests.test_random_derivatives import SEEDS, wide_step

        worse = [s for s in SEEDS if not fits_stocks_peak(lambda gelu: wide_step(gelu, s))]
        assert not worse, worse
        """,
        **MEASURES_PEAKS,
    )

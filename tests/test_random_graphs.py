"""Random programs give the same values, gradients and order of effects with our GELU as with stock.

Every effect appends a digit to one variable. In a Session nothing but control dependencies, which
run through the activations, makes the effects happen and puts them in order. Where the number of
rows is declared as unknown, some factors have three rows and others one.
"""

import contextlib
import os
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

import tf_gelu
from tests.helpers import normal
from tf_gelu._runtime.internals import tracing_for_xla

v1 = tf.compat.v1
WIDTH = 4
PATIENCE = 60  # seconds, after which a program counts as hung


def stock_gelu(x, form):
    if form == "none":
        return tf.nn.gelu(x)
    # In float64, the gradient of the tf.tanh of TensorFlow 2.22 fails in nested control flow.
    return x * tf.sigmoid(1.702 * x if form == "quick" else 1.5957691216 * (x + 0.044715 * x**3))


STOCK = SimpleNamespace(
    gelu=stock_gelu,
    geglu=lambda gate, value, form: stock_gelu(gate, form) * value,
    bias_gelu=lambda x, bias, form: stock_gelu(x + bias, form),
)


def add_a_row_and_reshape(x, bias):
    return tf.reshape(x[None] + bias[None], [x.shape[0] or -1, WIDTH])


class Program:
    """Builds the same random program from the same seed, with either set of functions."""

    def __init__(self, functions, seed, log, weights, bias):
        self.functions, self.random = functions, random.Random(seed)
        self.log, self.weights, self.bias = log, weights, bias
        self.layers = []  # for each feed-forward step: x, gelu(x) and the next layer's weights

    def block(self, tensors, depth=0):
        """Appends some steps, which may read any earlier tensor. Each waits for the one before."""
        tensors = list(tensors)
        steps = [self.activation, self.activation, self.feed_forward, self.effect]
        steps += [self.broadcast]
        # XLA cannot update a variable in a loop within a cond.
        steps += [self.cond, self.loop] * (depth < (1 if tracing_for_xla() else 2))
        for _ in range(self.random.randint(2, 4) if depth else 6):
            step = self.random.choice(steps)
            with tf.control_dependencies(tensors[-1:] if step == self.effect else []):
                result = step(tensors, depth)
            tensors.append(result + 0.5 * tensors[-1] if self.random.random() < 0.7 else result)
            if step != self.effect:  # the earlier effects must still lead to the final result
                with tf.control_dependencies([tensors[-2]]):
                    tensors[-1] = tf.identity(tensors[-1])
        return tensors[-1]

    def activation(self, tensors, depth):
        x, other = self.random.choices(tensors, k=2)
        form, f = self.random.choice(["none", "tanh", "quick"]), self.functions
        return self.random.choice(
            [
                lambda: f.gelu(x, form),
                lambda: f.geglu(x, tf.sin(other), form),
                lambda: f.bias_gelu(x, self.bias, form),
                lambda: f.gelu(x, form) * tf.sin(other),
                lambda: f.gelu(x, form) * self.bias,
            ]
        )()

    def feed_forward(self, tensors, depth):
        """The shapes that the rewrites look for, with readers and orderings that must stop them."""
        add = self.random.choice([tf.nn.bias_add, tf.add])
        add = self.random.choice([add, add, add_a_row_and_reshape])
        projected = self.random.choice(tensors) @ self.weights
        with tf.control_dependencies(self.maybe_effect(tensors)):
            hidden = add(projected, self.bias)
        y = self.functions.gelu(hidden, self.random.choice(["none", "tanh"]))
        weights = tf.sin(self.weights)
        self.layers.append((hidden, y, weights))
        if self.random.random() < 0.5:
            y = y * tf.sin(self.random.choice(tensors))
        if self.random.random() < 0.4:
            y = tf.where(tf.cos(9 * projected) > -0.5, y * 1.5, 0)  # as dropout does
        if self.random.random() < 0.4:
            y = tf.nn.batch_normalization(y, *tf.nn.moments(y, [1], keepdims=True), None, None, 1)
        shared = self.random.choice([None, None, hidden, y])
        return y @ weights if shared is None else y @ weights + shared

    def broadcast(self, tensors, depth):
        """A gate whose factors differ in shape, though TensorFlow's inference may not show it."""
        x = self.random.choice(tensors)
        unknown = x.shape[0] is None and not tracing_for_xla()  # XLA needs sizes that it can know
        row = x[: tf.shape(x)[0] // 3] if unknown else x[:1]

        def after_cond():
            return x, tf.cond(tf.reduce_sum(x * x) < 0, lambda: tf.sin(x), lambda: tf.sin(row))

        def after_partition():
            rows = tf.stop_gradient(tf.concat([x, row], 0))  # Grappler breaks any Mul's gradient
            return tf.dynamic_partition(rows, [0, 0, 0, 1], 2)

        pairs = [lambda: (x, row), lambda: (x, tf.reduce_mean(x))]
        pairs += [after_cond, after_cond, after_partition] * unknown
        gate, value = self.random.sample(self.random.choice(pairs)(), 2)
        return tf.ensure_shape(self.functions.gelu(gate, "none") * value + x, x.shape)

    def maybe_effect(self, tensors):
        with tf.control_dependencies(tensors[-1:]):
            return [self.append_digit()] if self.random.random() < 0.3 else []

    def append_digit(self):
        return self.log.assign((self.log.read_value() * 10 + self.random.randint(1, 9)) % 2**50)

    def effect(self, tensors, depth):
        """Only the control dependencies of a GELU tie this effect to the result."""
        effect, x = self.append_digit(), self.random.choice(tensors)
        with tf.control_dependencies(None if depth == 0 else []), tf.control_dependencies([effect]):
            return self.functions.gelu(x, "none")

    def nested(self, depth):
        """A block with a seed of its own, since TensorFlow may trace it more than once."""
        seed = self.random.random()
        shared = (self.log, self.weights, self.bias)
        return lambda tensors: Program(self.functions, seed, *shared).block(tensors, depth + 1)

    def cond(self, tensors, depth):
        then, otherwise = self.nested(depth), self.nested(depth)
        with tf.control_dependencies(tensors[-1:]):
            predicate = tf.reduce_sum(self.random.choice(tensors)) > 0.1
        return tf.cond(predicate, lambda: then(tensors), lambda: otherwise(tensors))

    def loop(self, tensors, depth):
        body = self.nested(depth)
        return tf.while_loop(
            lambda i, _: i < 2,
            lambda i, y: (i + 1, tf.sin(y + body([*tensors, y]))),
            (0, tensors[-1]),
            parallel_iterations=1,
            maximum_iterations=2,  # XLA needs it for the gradient
        )[1]


def inputs():
    shapes = [(3, WIDTH), (WIDTH, WIDTH), (WIDTH,)]
    return [normal(*s, dtype="float64", seed=i, scale=0.5).numpy() for i, s in enumerate(shapes)]


def declared(seed):
    """The shapes of the inputs, which for half of the seeds leave the number of rows unknown."""
    return [(random.Random(seed).choice([3, None]), WIDTH), (WIDTH, WIDTH), (WIDTH,)]


def signature(seed):
    return [tf.TensorSpec(shape, "float64") for shape in declared(seed)]


def build(functions, seed, log, x, weights, bias):
    program = Program(functions, seed, log, weights, bias)
    y = program.block([x, program.feed_forward([x], 0)])
    gradients = tf.gradients(y, [x, weights, bias], unconnected_gradients="zero")
    hidden, activated, _ = program.random.choice(program.layers)
    upstream = program.random.choice([tf.reduce_sum(y), y[0], y[:1], y])
    return [y, *gradients, *tf.gradients(activated, hidden, upstream)]


def build_in_two_steps(functions, seed, log, x, weights, bias):
    """A weight's gradient, and a function that goes on from there given a factor."""
    program = Program(functions, seed, log, weights, bias)
    y = program.block([program.feed_forward([x], 0)])
    hidden, activated, weights = program.layers[0]
    dw, upstream = tf.gradients(y, [weights, activated])
    return dw, lambda factor: [y, *tf.gradients(activated, hidden, upstream * factor)]


def in_function(functions, seed, builder=build, **options):
    log = tf.Variable(0, dtype=tf.int64)
    step = tf.function(
        lambda *xs: builder(functions, seed, log, *xs), signature(seed), autograph=False, **options
    )
    return step(*inputs()), log.numpy()


def under_an_eager_tape(functions, seed):
    log, operands = tf.Variable(0, dtype=tf.int64), list(map(tf.constant, inputs()))

    def forward(x, weights, bias):
        program = Program(functions, seed, log, weights, bias)
        return program.block([x, program.feed_forward([x], 0)], depth=1)

    with tf.GradientTape() as tape:
        tape.watch(operands)
        y = tf.function(forward, signature(seed), autograph=False)(*operands)
    return [y, *tape.gradient(y, operands, unconnected_gradients="zero")], log.numpy()


def through_queues(functions, seed):
    """Another thread gives the factor only once it has the weight's gradient."""
    sent, received = (tf.queue.FIFOQueue(1, tf.float64, [()]) for _ in range(2))

    def builder(*arguments):
        dw, finish = build_in_two_steps(*arguments)
        sent.enqueue(tf.reduce_sum(dw))
        return finish(received.dequeue())

    answer = threading.Thread(target=lambda: received.enqueue(sent.dequeue()), daemon=True)
    answer.start()
    give_up = threading.Timer(PATIENCE, received.close)
    give_up.start()
    try:
        return in_function(functions, seed, builder)
    finally:
        give_up.cancel()


def whole_run(session, feeds, *arguments):
    return session.run(build(*arguments, *feeds), feeds)


def partial_run(session, feeds, *arguments):
    """The client feeds the factor only once it has the weight's gradient."""
    dw, finish = build_in_two_steps(*arguments, *feeds)
    results = finish(factor := v1.placeholder(tf.float64, []))
    run = session.partial_run_setup([dw, *results], [*feeds, factor])
    return session.partial_run(run, results, {factor: session.partial_run(run, dw, feeds).sum()})


def in_session(functions, seed, run=whole_run, **options):
    config = v1.ConfigProto(operation_timeout_in_ms=1000 * PATIENCE)
    config.graph_options.rewrite_options.MergeFrom(RewriterConfig(**options))
    values = inputs()
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        log = tf.Variable(0, dtype=tf.int64)
        feeds = [v1.placeholder(tf.float64, shape) for shape in declared(seed)]
        session.run(log.initializer)
        results = run(session, dict(zip(feeds, values, strict=True)), functions, seed, log)
        return results, session.run(log)


@contextlib.contextmanager
def v1_control_flow():
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


RUNNERS = {
    "function": in_function,
    "xla": lambda *case: in_function(*case, jit_compile=True),
    "eager tape": under_an_eager_tape,
    "queues": through_queues,
    "session": in_session,
    "partial run": lambda *case: in_session(*case, partial_run),
    "v1": v1_control_flow()(in_session),
    "v1 without Grappler": v1_control_flow()(
        lambda *case: in_session(*case, disable_meta_optimizer=True)
    ),
    "v1 with the layout optimizer": v1_control_flow()(
        lambda *case: in_session(*case, cpu_layout_conversion="NCHW_TO_NHWC")
    ),
}


SEEDS = [*range(int(os.getenv("TF_GELU_TEST_SEEDS", "2")))]
SEEDS += [pytest.param(len(SEEDS) + i, marks=pytest.mark.slow) for i in range(3)]


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("seed", SEEDS)
def test_same_as_stock(runner, seed, has_kernels):
    seed = f"{runner} {seed}"
    with tf.device("CPU"), tf_gelu.count_kernels() as counts:
        (ours, our_log), (stock, stock_log) = (RUNNERS[runner](f, seed) for f in (tf_gelu, STOCK))
    assert our_log == stock_log
    for got, expected in zip(ours, stock, strict=True):
        np.testing.assert_allclose(
            got, expected, rtol=1e-5, atol=1e-6
        )  # stock has float32 constants
    assert bool(counts) == (has_kernels and runner != "xla")

"""Grappler's layout optimizer adds no more transposes around our GELU than around stock GELU.

On a GPU it moves convolutions to channels-first. On a CPU it moves them the other way, on request.
"""

import functools
import random

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.python.framework.test_util import IsMklEnabled

import tf_gelu
from tests.helpers import STOCK_OPS, run_and_count, transposes
from tests.test_random_graphs import STOCK

v1 = tf.compat.v1
pytestmark = pytest.mark.kernels
HINT_OPS = {"Less", "Select", "Maximum"}  # loops and gradients may have their own


class Layers:
    def __init__(self, functions, device):
        self.functions, self.weights = functions, []
        self.format, self.channels = ("NHWC", 3) if device == "GPU" else ("NCHW", 1)
        self.pixels = [axis for axis in (1, 2, 3) if axis != self.channels]

    def weight(self, *shape):
        value = np.random.default_rng(len(self.weights)).normal(0, 0.1, shape)
        self.weights.append((v1.placeholder(tf.float32, shape), value))
        return self.weights[-1][0]

    def conv(self, x):
        kernel = self.weight(3, 3, x.shape[self.channels], 8)
        y = tf.nn.conv2d(x, kernel, 1, "SAME", self.format)
        return tf.nn.bias_add(y, self.weight(8), self.format)

    def gelu(self, x):
        return self.functions.gelu(x, "none")

    def block(self, x):
        return self.gelu(self.conv(x))

    def after(self, first, x):
        """GELU of x, which waits for `first`, and is itself waited for."""
        with tf.control_dependencies([first]):
            y = self.gelu(x)
        with tf.control_dependencies([y]):
            return self.conv(x) + y + first

    def loop(self, x):
        kernel = self.weight(3, 3, 8, 8)

        def body(y):
            return [self.gelu(tf.nn.conv2d(y, kernel, 1, "SAME", self.format))]

        return tf.while_loop(lambda _: True, body, [x], maximum_iterations=2)[0]

    def at_random(self, x, seed):
        """Steps that read any earlier tensors. Some add to a variable that scales the result."""
        choose, counter, tensors = random.Random(seed).choice, tf.Variable(1.0), [x, self.conv(x)]

        def counted(y):
            with tf.control_dependencies([counter.assign_add(0.25)]):
                return choose([tf.identity, self.gelu])(y)

        steps = [
            lambda a, b: self.gelu(a),
            lambda a, b: self.block(a),
            lambda a, b: self.conv(a) + b,
            lambda a, b: self.gelu(a) * tf.sin(b),
            lambda a, b: self.functions.geglu(tf.sin(b), a, "none"),
            lambda a, b: self.conv(tf.concat([a, b], self.channels)),
            lambda a, b: a * tf.sigmoid(tf.reduce_mean(b, self.pixels, keepdims=True)),
            lambda a, b: tf.reshape(tf.sin(tf.reshape(a, [-1])), [-1, 8, 8, 8]),
            lambda a, b: counted(a),
        ]
        for _ in range(7):
            tensors.append(choose(steps)(tensors[-1], choose(tensors)))
        with tf.control_dependencies(tensors[-1:]):
            return tensors[-1] * counter.read_value()


NETWORKS = {
    "three blocks": lambda n, x: n.block(n.block(n.block(x))),
    "residual": lambda n, x: n.block((y := n.block(x)) + n.block(y)),
    "GELU of a sum": lambda n, x: n.conv(n.gelu((y := n.block(x)) + n.conv(y))),
    "two GELUs in a row": lambda n, x: n.conv(n.gelu(n.block(x))),
    "concatenation": lambda n, x: n.block(tf.concat([n.block(x), n.block(x)], n.channels)),
    "pooling": lambda n, x: tf.reduce_mean(
        n.block(tf.nn.max_pool2d(n.block(x), 2, 2, "SAME", n.format)), n.pixels
    ),
    "flattening": lambda n, x: tf.reshape(n.block(x), [-1, 8**3]) @ n.weight(8**3, 2),
    "squeeze and excitation": lambda n, x: n.conv(
        (y := n.block(x)) * tf.sigmoid(tf.reduce_mean(y, n.pixels, keepdims=True))
    ),
    "a gate by hand": lambda n, x: n.conv(n.block(x) * n.conv(x)),
    "geglu": lambda n, x: n.conv(n.functions.geglu(n.conv(x), n.conv(x), "none")),
    "geglu of an input": lambda n, x: n.conv(n.functions.geglu(x, n.conv(x), "none")),
    "control dependencies": lambda n, x: n.after(n.block(x * x), n.conv(x)),
    "a reference variable": lambda n, x: n.block(n.block(x) * v1.Variable(2.0, use_resource=False)),
    "a loop": lambda n, x: n.conv(n.loop(n.block(x))),
}


def session_on(device, **options):
    devices = {"CPU": 2, "GPU": int(device == "GPU")}
    config = v1.ConfigProto(allow_soft_placement=True, device_count=devices)
    layout = "NCHW_TO_NHWC" if device == "CPU" else 0
    rewrites = RewriterConfig(cpu_layout_conversion=layout, **options)
    config.graph_options.rewrite_options.CopyFrom(rewrites)
    return v1.Session(config=config)


def run(network, functions, device, batch, training):
    with tf.Graph().as_default(), session_on(device) as session:
        layers, x = Layers(functions, device), v1.placeholder(tf.float32, [batch, 8, 8, 8])
        y = network(layers, x)
        feeds = {x: np.random.default_rng(0).normal(size=[2, 8, 8, 8]), **dict(layers.weights)}
        fetches = [y, *(tf.gradients(tf.reduce_sum(tf.sin(y)), list(feeds)) if training else [])]
        session.run(v1.global_variables_initializer())
        return run_and_count(session, fetches, feeds)


def compare(network, device, batch, training):
    """Checks our results against stock's, and returns the numbers of transposes."""
    if training and device == "CPU" and not IsMklEnabled():
        pytest.skip("only oneDNN has the gradients of channels-first convolutions on a CPU")
    (ours, our_ops), (stock, stock_ops) = (
        run(network, functions, device, batch, training) for functions in (tf_gelu, STOCK)
    )
    assert not (STOCK_OPS - {"Sigmoid"} | {"IdentityN"}) & set(our_ops)
    assert all(our_ops[op] <= stock_ops[op] for op in HINT_OPS)
    for got, expected in zip(ours, stock, strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())
    return transposes(our_ops), transposes(stock_ops)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("batch", [2, None])
@pytest.mark.parametrize("network", NETWORKS)
def test_no_more_transposes_than_stock(network, batch, training, device):
    ours, stock = compare(NETWORKS[network], device, batch, training)
    assert 0 < ours <= stock


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_random_networks(training, device):
    """Grappler chooses greedily, so for a single network either side may come out ahead."""
    networks = [functools.partial(Layers.at_random, seed=seed) for seed in range(12)]
    counts = [compare(n, device, [2, None][i % 2], training) for i, n in enumerate(networks)]
    ours, stock = np.sum(counts, 0)
    assert 0 < ours <= stock


def convolved(device, volume=False):
    """A convolution of a placeholder, and the feed for that."""
    layers, x = Layers(tf_gelu, device), v1.placeholder(tf.float32, [2, 8, 8, 8] + [8] * volume)
    form = layers.format.replace("H", "DH") if volume else layers.format
    y = tf.nn.convolution(x, tf.ones([1] * (2 + volume) + [8, 8]), 1, "SAME", form)
    return y, {x: np.ones(x.shape)}


def test_a_session_can_feed_the_result_of_a_gelu_in_place_of_its_input(device):
    with tf.Graph().as_default(), session_on(device) as session:
        y = tf_gelu.gelu(v1.placeholder(tf.float32))
        assert session.run(2 * y, {y: 3}) == 6


def test_a_session_can_feed_the_result_of_a_gelu_after_a_convolution(device):
    with tf.Graph().as_default(), session_on(device) as session:
        y = tf_gelu.gelu(convolved(device)[0])
        assert np.all(session.run(2 * y, {y: np.ones(y.shape)}) == 2)


@pytest.mark.parametrize("volume", [False, True], ids=["image", "volume"])
def test_an_effect_that_follows_a_gelu_still_happens(device, volume):
    with tf.Graph().as_default(), session_on(device) as session:
        counter, (x, feeds) = tf.Variable(0.0), convolved(device, volume)
        y = tf_gelu.gelu(x)
        with tf.control_dependencies([counter.assign_add(1)]):
            y = tf.identity(y)
        session.run(counter.initializer)
        session.run(tf.reshape(y, [-1]), feeds)
        assert session.run(counter) == 1


def test_a_session_can_run_an_op_for_the_effects_before_it(device):
    with tf.Graph().as_default(), session_on(device) as session:
        queue, (x, feeds) = tf.queue.FIFOQueue(1, tf.float32), convolved(device)
        session.run(queue.enqueue(tf.ones(x.shape)))
        session.run(tf_gelu.geglu(x, queue.dequeue()).op, feeds)
        assert session.run(queue.size()) == 0


def test_grappler_still_merges_equal_work(device):
    with tf.Graph().as_default(), session_on(device) as session:
        x, feeds = convolved(device)
        twice = tf.sin(tf_gelu.gelu(x)) - tf.sin(tf_gelu.gelu(x))
        _, ops = run_and_count(session, twice, feeds)
        assert (ops["Gelu"], ops["Sin"]) == (1, 1)


def test_another_device_can_wait_for_a_gelu(device):
    """TensorFlow then adds nodes that are named after our op, as the pass does."""
    with tf.Graph().as_default(), session_on(device) as session:
        x, feeds = convolved(device)
        y = tf_gelu.gelu(x)
        with tf.device("CPU:1"), tf.control_dependencies([y]):
            later = tf.negative(*feeds)
        assert np.all(session.run([tf.reshape(y, [-1]), later], feeds)[1] == -1)


def test_mixed_precision_leaves_a_float32_result_unrounded(device):
    if device == "CPU" and not IsMklEnabled():
        pytest.skip("on a CPU, mixed precision needs oneDNN")
    option = "auto_mixed_precision" + "_onednn_bfloat16" * (device == "CPU")
    with tf.Graph().as_default(), session_on(device, **{option: "ON"}) as session:
        x, feeds = convolved(device)
        y = tf_gelu.gelu(tf.exp(x))  # Grappler keeps an exponential in float32
        reader = tf.nn.conv2d(y, tf.ones([1, 1, 8, 8]), 1, "SAME", Layers(tf_gelu, device).format)
        result, _ = session.run([tf.reshape(y, [-1]), tf.sin(reader)], feeds)
    np.testing.assert_allclose(result, np.exp(8), rtol=1e-6)

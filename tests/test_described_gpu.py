"""Grappler optimizes a step for a GPU that is only described, and the CPU runs the result."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2, device_properties_pb2
from tensorflow.python.grappler import cluster, tf_optimizer

import tf_gelu
from tests.helpers import STOCK, normal, op_types, python, rewritten, step_of
from tf_gelu._runtime import internals

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="Grappler needs stock GPU kernels"),
]


def optimized_for_a_gpu(activation, option):
    """The ops and results of a convolutional step, once Grappler and then the pass are done."""
    filters = [normal(3, 3, 8, 8, seed=i, scale=0.1) for i in range(3)]
    biases = [normal(8, seed=i) for i in range(3)]

    def step(x, *weights):
        def network(y):
            for kernel, bias in zip(weights[:3], weights[3:], strict=True):
                y = activation(tf.nn.bias_add(tf.nn.conv2d(y, kernel, 1, "SAME"), bias))
            return y

        return tf.nest.flatten(step_of(network, *weights)(x))

    arguments = [normal(2, 6, 6, 8), *filters, *biases]
    traced = tf.function(step, autograph=False).get_concrete_function(*arguments)
    meta_graph = tf.compat.v1.train.export_meta_graph(
        graph=traced.graph, graph_def=traced.graph.as_graph_def()
    )
    for node in meta_graph.graph_def.node:
        node.device = "/device:GPU:0"
    meta_graph.collection_def["train_op"].node_list.value.extend(t.name for t in traced.outputs)
    properties = device_properties_pb2.DeviceProperties(type="GPU")
    properties.environment.update(architecture="8.0", cuda="12000", cudnn="9000")
    gpu = device_properties_pb2.NamedDevice(name="/device:GPU:0", properties=properties)
    config = config_pb2.ConfigProto()
    config.graph_options.rewrite_options.remapping = config.graph_options.rewrite_options.OFF
    setattr(config.graph_options.rewrite_options, option, config.graph_options.rewrite_options.ON)
    graph = tf_optimizer.OptimizeGraph(config, meta_graph, cluster=cluster.Cluster(devices=[gpu]))
    for node in graph.node:
        node.device = ""

    @tf.function(autograph=False)
    def optimized(*arguments):
        inputs = {t.name: x for t, x in zip(traced.inputs, arguments, strict=True)}
        return tf.graph_util.import_graph_def(graph, inputs, [t.name for t in traced.outputs])

    with tf.device("CPU"):
        return op_types(rewritten(optimized, *arguments)), optimized(*arguments)


def hint(tensor):
    tensor.op._set_attr("_tf_gelu_layout_hint", tf.compat.v1.AttrValue(b=True))
    return tensor


def plain(op, **operands):
    return op(**operands, approximate="tanh")


def with_hint(op, **operands):
    """One of our ops as the pass hands it to Grappler on a GPU, unless precision is mixed."""
    y = plain(op, **operands)
    for x in operands.values():
        y = hint(tf.raw_ops.Select(condition=tf.less(x, x), x=y, y=y))
    return hint(tf.identity_n([hint(tf.maximum(y, y))])[0])


def compare(option, call, tolerance):
    @tf.custom_gradient
    def our_gelu(x):
        def gradient(upstream):
            return call(tf_gelu.raw_ops.GeluGrad, gradients=upstream, features=x)

        return call(tf_gelu.raw_ops.Gelu, features=x), gradient

    (our_ops, ours), (stock_ops, stock) = (
        optimized_for_a_gpu(f, option) for f in (our_gelu, STOCK["tanh"])
    )
    for got, expected in zip(ours, stock, strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    return our_ops, stock_ops


def test_the_layout_optimizer_leaves_as_few_transposes_as_for_stock():
    python(
        """
        from tests.helpers import transposes
        from tests.test_described_gpu import compare, with_hint
        ours, stock = compare("layout_optimizer", with_hint, 1e-5)
        assert transposes(ours) == transposes(stock) == 2
        """,
        TF_ENABLE_ONEDNN_OPTS="1",  # only oneDNN has channels-first convolutions for a CPU
    )


def test_mixed_precision_needs_no_more_casts_than_for_stock():
    if "GPU" not in internals.kernel_devices("Gelu"):
        pytest.skip("needs a build with CUDA")
    tf.config.optimizer.set_experimental_options({"auto_mixed_precision": True})
    tf.function(lambda x: tf_gelu.gelu(x))(1.0)  # the pass puts our ops on Grappler's list
    tf.config.optimizer.set_experimental_options({"auto_mixed_precision": False})
    ours, stock = compare("auto_mixed_precision", plain, 2e-2)
    assert 0 < ours["Cast"] <= stock["Cast"]

"""Recognises the output of a matrix product or convolution, which runtimes fuse with a GELU."""

import tensorflow as tf

_PRODUCTS = {
    *("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"),
    *("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative"),
    *("Conv2DBackpropInput", "Conv3DBackpropInputV2"),  # transposed convolutions
}
_RESHAPES = {"Identity", "Reshape", "Squeeze"}


def follows_product(x: tf.Tensor) -> bool:
    """Whether `x` is such an output in a graph, with or without a bias."""
    if not tf.is_symbolic_tensor(x):
        return False
    node = _producer(x)
    if node.type == "BiasAdd" or (node.type in ("Add", "AddV2") and _is_vector(node.inputs[1])):
        node = _producer(node.inputs[0])
    return node.type in _PRODUCTS


def _producer(x: tf.Tensor) -> tf.Operation:
    while x.op.type in _RESHAPES:
        x = x.op.inputs[0]
    return x.op


def _is_vector(x: tf.Tensor) -> bool:
    return x.shape.rank is not None and sum(size != 1 for size in x.shape) <= 1

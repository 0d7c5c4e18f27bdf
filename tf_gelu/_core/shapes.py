"""Stock ops that refuse the same shapes as the kernels, and work along a bias's axis.

The checks are ops that fail, since XLA drops assertions.
"""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow import Tensor


def broadcast_like(x: Tensor | tf.IndexedSlices, like: Tensor) -> Tensor:
    x = tf.convert_to_tensor(x)
    if x.shape == like.shape and x.shape.is_fully_defined():
        return x
    return tf.broadcast_to(x, tf.shape(like))


def same_shape(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Each tensor can be broadcast to the shape of the other only if the two shapes are equal."""
    return broadcast_like(a, b), broadcast_like(b, a)


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    """Unlike `+`, this takes only a vector that is as long as the last axis."""
    if x.shape.rank in (None, 1):  # BiasAdd needs two axes
        return tf.squeeze(tf.nn.bias_add(tf.expand_dims(x, 0), bias), 0)
    return tf.nn.bias_add(x, bias)


def add_bias_per_example(x: Tensor, bias: Tensor, batched: Sequence[bool]) -> Tensor:
    """`x + bias`, where either may have a batch axis in front, as `batched` says."""
    if not batched[1]:
        return add_bias(x, bias)
    shape = tf.shape(bias)
    row_axes = tf.ones([tf.rank(x) - 1 - batched[0]], shape.dtype)
    return x + tf.reshape(bias, tf.concat([shape[:1], row_axes, shape[1:]], 0))


def sum_rows(x: Tensor, first_axis: int = 0) -> Tensor:
    """Sums over the axes from `first_axis` on, except the last."""
    rank = tf.rank(x) if x.shape.rank is None else x.shape.rank
    return tf.reduce_sum(x, tf.range(first_axis, rank - 1))

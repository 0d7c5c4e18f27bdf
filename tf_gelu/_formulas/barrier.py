"""Ways to keep XLA from merging, fusing or moving ops. They change no value."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from tf_gelu._runtime.internals import stop_recording, xla_optimization_barrier


def barrier(x: Tensor) -> Tensor:
    """`x`, which XLA must store in its own type, and cannot look through."""
    if not xla_optimization_barrier:
        return x
    result = _compiled(_identity, x.dtype)(x)
    result.set_shape(x.shape)
    return result


def ones_after(earlier: Tensor) -> list[Tensor]:
    """Two scalar ones that XLA has only once it has `earlier`, and whose values it cannot know."""
    with stop_recording():
        return list(_compiled(_ones_after, earlier.dtype)(earlier))


@tf.custom_gradient  # a SavedModel stores this gradient, so a process without tf_gelu has it too
def _identity(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    return xla_optimization_barrier([x])[0], lambda upstream: upstream


def _ones_after(earlier: Tensor) -> list[Tensor]:
    shape = tf.shape(earlier)
    first = tf.slice(earlier, 0 * shape, tf.minimum(shape, 1))
    one = tf.maximum(tf.cast(tf.reduce_any(first < 0), earlier.dtype), 1)
    return [tf.stop_gradient(tf.reshape(x, [])) for x in xla_optimization_barrier([one, one])]


@functools.cache
def _compiled(function: Callable[[Tensor], Any], dtype: tf.DType) -> Callable[[Tensor], Any]:
    """Only XLA has the barrier, and a graph that was traced for XLA may later run without it."""
    signature = [tf.TensorSpec(None, dtype)]
    return tf.function(function, input_signature=signature, jit_compile=True, autograph=False)

"""Chooses between TensorFlow and Keras's other backends, by the type of a tensor."""

from typing import Any

import tensorflow as tf

from tf_gelu import _functions, _other_backends


def functions_for(x: object) -> Any:
    """The module whose `gelu`, `geglu` and `bias_gelu` can take `x`."""
    if isinstance(x, tf.Tensor) or not _other_backends.owns(x):
        return _functions
    return _other_backends

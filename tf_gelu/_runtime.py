"""What the kernels can do in this process, and what they have done."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_gelu import _private
from tf_gelu._loader import OPS, library


def _info() -> Any:
    with _private.eager_mode(), tf.device("CPU:0"):
        return library.gelu_runtime_info()


def instruction_set() -> str:
    return str(_info().instruction_set.numpy().decode())


def built_with_cuda() -> bool:
    return "GPU" in _private.kernel_devices("Gelu")


@functools.cache
def has_kernels(device_scope: str) -> bool:
    """Whether our ops run on the device where TensorFlow puts a stock op in this eager scope."""
    with tf.device(device_scope), _private.stop_recording():
        empty = tf.nn.relu(tf.zeros([0]))
        if tf.DeviceSpec.from_string(empty.device).device_type == "CPU":
            return True
        try:
            if library.gelu(empty).device == empty.device:
                return True
            reason = "This build has no kernels for it; for a GPU, reinstall with TF_GELU_CUDA=1."
        except tf.errors.OpError as error:
            reason = error.message
    warnings.warn(f"tf_gelu runs stock ops on {empty.device}. {reason}", stacklevel=2)
    return False


@contextlib.contextmanager
def count_kernels() -> Iterator[collections.Counter[str]]:
    """Counts the fused kernels that run, on any thread, while the block does.

    The counter is filled in when the block ends. It stays empty if stock ops or XLA did the work.
    """
    counts: collections.Counter[str] = collections.Counter()
    before = _info().calls.numpy()
    try:
        yield counts
    finally:
        calls = _info().calls.numpy() - before
        counts.update({op: int(n) for op, n in zip(OPS, calls, strict=True) if n})

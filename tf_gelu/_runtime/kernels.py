"""What the kernels can do in this process, and what they have done."""

import collections
import contextlib
import enum
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_gelu._runtime import internals, library

# Each `explain()` that is under way. It hears of eager calls, and of recomputing under XLA.
listeners: list[Any] = []


def _info() -> Any:
    """Runs at once and in this process, even within a graph or a remote scope."""
    this_process = internals.context().host_address_space()
    with internals.eager_mode(), tf.device(f"{this_process}/device:CPU:0"):
        return library.module.gelu_runtime_info()


def instruction_set() -> str:
    return str(_info().instruction_set.numpy().decode())


def built_with_cuda() -> bool:
    return "GPU" in internals.kernel_devices("Gelu")


class EagerRoute(enum.Enum):
    KERNEL = enum.auto()
    STOCK_OPS = enum.auto()
    REMOTE = enum.auto()  # only the other process knows whether it has the kernels


def route_of(operands: Sequence[tf.Tensor], device_scope: str) -> EagerRoute:
    if internals.dtensor_is_in_use() and any(
        internals.DTENSOR_DEVICE in x.device for x in operands
    ):
        return EagerRoute.STOCK_OPS
    return eager_route(device_scope)


@functools.cache
def eager_route(device_scope: str) -> EagerRoute:
    """How to run our ops in the current device scope. Its name is only the key of the cache."""
    scope = tf.DeviceSpec.from_string(device_scope)
    here = tf.DeviceSpec.from_string(internals.context().host_address_space())
    if here.make_merged_spec(scope.replace(device_type=None, device_index=None)) != here:
        return EagerRoute.REMOTE
    if not library.module or internals.DTENSOR_DEVICE in device_scope:
        return EagerRoute.STOCK_OPS

    # With no scope TensorFlow prefers a GPU, so see where it puts a stock op and where ours.
    with internals.stop_recording():
        empty = tf.raw_ops.Relu(features=tf.zeros([0]))
        if tf.DeviceSpec.from_string(empty.device).device_type == "CPU":
            return EagerRoute.KERNEL
        try:
            if library.module.gelu(empty).device == empty.device:
                return EagerRoute.KERNEL
            reason = "This build has no kernels for it; for a GPU, reinstall with TF_GELU_CUDA=1."
        except tf.errors.OpError as error:
            reason = error.message
    _warn_once(f"tf_gelu runs stock ops on {empty.device}. {reason}")
    return EagerRoute.STOCK_OPS


_warn_once = functools.cache(warnings.warn)


def _calls_so_far() -> collections.Counter[str]:
    if not library.module:
        return collections.Counter()
    info = _info()
    ops = [name.decode() for name in info.ops.numpy()]
    return collections.Counter(dict(zip(ops, info.calls.numpy().tolist(), strict=True)))


@contextlib.contextmanager
def count_kernels() -> Iterator[collections.Counter[str]]:
    """Counts the fused kernels that run, on any thread of this process, while the block does.

    The counter is filled in when the block ends. It stays empty if stock ops or XLA did the work.
    """
    counts: collections.Counter[str] = collections.Counter()
    before = _calls_so_far()
    try:
        yield counts
    finally:
        counts.update(_calls_so_far() - before)

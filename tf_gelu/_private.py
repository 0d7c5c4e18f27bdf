"""Every use of TensorFlow's private names, so that a new release can break only this module."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.eager.context import context, eager_mode
from tensorflow.python.eager.record import record_operation, stop_recording
from tensorflow.python.framework import kernels, op_def_registry, ops
from tensorflow.python.ops import array_grad, control_flow_util  # noqa: F401  (IdentityN's gradient)
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.util import dispatch

__all__ = ["context", "dispatch", "eager_mode", "pfor", "record_operation", "stop_recording"]

Handler = Callable[..., Any]


def is_keras_symbol(x: object) -> bool:
    """Whether `x` stands for a tensor in a Functional model, of Keras 3 or tf_keras."""
    return hasattr(x, "_keras_history")


def is_registered(op: str) -> bool:
    return op_def_registry.get(op) is not None


def kernel_devices(op: str) -> set[str]:
    return {kernel.device_type for kernel in kernels.get_registered_kernels_for_op(op).kernel}


def in_xla_context() -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(ops.get_default_graph()))


def set_attr(op: tf.Operation, name: str, value: str | bool) -> None:
    op._set_attr(
        name, AttrValue(s=value.encode()) if isinstance(value, str) else AttrValue(b=value)
    )


def wrap_gradient(op: str, wrap: Callable[[Handler], Handler]) -> None:
    entry = ops.gradient_registry._registry[op]
    entry["type"] = wrap(entry["type"])


def wrap_vectorizer(op: str, wrap: Callable[[Handler], Handler]) -> None:
    pfor._pfor_converter_registry[op] = wrap(pfor._pfor_converter_registry[op])

"""Every use of TensorFlow's private names, so that a new release can break only this module."""

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_optimization_barrier
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.impl.api import autograph_artifact as skip_autograph
from tensorflow.python.eager.context import context, eager_mode
from tensorflow.python.eager.record import record_operation, should_record_backprop, stop_recording
from tensorflow.python.framework import convert_to_constants, kernels, op_def_registry, ops
from tensorflow.python.framework.weak_tensor import WeakTensor
from tensorflow.python.ops import array_grad, control_flow_util  # noqa: F401  (IdentityN's gradient)
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.ops.weak_tensor_ops import weak_tensor_unary_op_wrapper as keep_weak_type
from tensorflow.python.saved_model.fingerprinting_utils import write_fingerprint
from tensorflow.python.saved_model.loader_impl import parse_saved_model
from tensorflow.python.util import dispatch

__all__ = [
    "WeakTensor",
    "context",
    "dispatch",
    "eager_mode",
    "keep_weak_type",
    "parse_saved_model",
    "pfor",
    "record_operation",
    "should_record_backprop",
    "skip_autograph",
    "stop_recording",
    "write_fingerprint",
    "xla_optimization_barrier",
]

EagerTensor = ops.EagerTensor
execute_eagerly = pywrap_tfe.TFE_Py_FastPathExecute  # what the generated wrappers call
Handler = Callable[..., Any]


def keras_package() -> str:
    """The package that `tf.keras` stands for, or would if it were used now.

    Unlike any use of `tf.keras`, asking this leaves the choice open.
    """
    chosen = tf.keras
    if type(chosen).__name__ != "KerasLazyLoader":
        return str(chosen.__name__.partition(".")[0])
    return "tf_keras" if os.getenv("TF_USE_LEGACY_KERAS") in ("true", "True", "1") else "keras"


def is_keras_symbol(x: object) -> bool:
    """Whether `x` stands for a tensor in a Functional model, of Keras 3 or tf_keras."""
    return type(x).__name__.endswith("KerasTensor")


def producer_name(symbol: Any) -> str | None:
    """The name of the layer that gave a symbolic tensor."""
    history = getattr(symbol, "_keras_history", None)
    return history[0].name if history else None


def op_schema(op: str) -> Any:
    """The `OpDef` that `REGISTER_OP` made, or None."""
    return op_def_registry.get(op)


def kernel_devices(op: str) -> set[str]:
    return {kernel.device_type for kernel in kernels.get_registered_kernels_for_op(op).kernel}


def tracing_for_xla() -> bool:
    """Whether the graph being traced is that of a `jit_compile=True` function, or lies in one."""
    return bool(control_flow_util.GraphOrParentsInXlaContext(ops.get_default_graph()))


def shap_is_tracing() -> bool:
    """Whether SHAP's DeepExplainer has swapped the gradients of stock ops for its own rules."""
    return "shap_Mul" in ops.gradient_registry._registry


def set_attr(op: tf.Operation, name: str, value: str) -> None:
    op._set_attr(name, AttrValue(s=value.encode()))


def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def position(op: tf.Operation) -> int:
    """A number that rises in the order in which ops were traced."""
    return int(op._id)


def successors(op: tf.Operation) -> list[tf.Operation]:
    return [*(reader for y in op.outputs for reader in y.consumers()), *op._control_outputs]


def wrap_gradient(op: str, wrap: Callable[[Handler], Handler]) -> None:
    entry = ops.gradient_registry._registry[op]
    entry["type"] = wrap(entry["type"])


def wrap_vectorizer(op: str, wrap: Callable[[Handler], Handler]) -> None:
    pfor._pfor_converter_registry[op] = wrap(pfor._pfor_converter_registry[op])


def add_vectorizer(op: str, vectorizer: Handler) -> None:
    pfor._pfor_converter_registry.setdefault(op, vectorizer)


def wrap_freezing(wrap: Callable[[Handler], Handler]) -> None:
    """Wraps the step that gives every `convert_variables_to_constants` function its GraphDef."""
    step = convert_to_constants._replace_variables_by_constants
    convert_to_constants._replace_variables_by_constants = wrap(step)

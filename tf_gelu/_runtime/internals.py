"""Every use of TensorFlow's private names, so that a new release can break only this module.

The package cannot work without the first few. Each of the others serves one feature, and its loss
costs only that feature.
"""

import contextlib
import operator
import os
import pkgutil
import random
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

Handler = Callable[..., Any]

OLDEST_TENSORFLOW = (2, 13)
VERSION = tuple(map(int, tf.__version__.split(".")[:2]))
if VERSION < OLDEST_TENSORFLOW:
    _oldest = ".".join(map(str, OLDEST_TENSORFLOW))
    raise ImportError(f"tf_gelu needs TensorFlow {_oldest} or later, but this is {tf.__version__}.")


def _optional(name: str, default: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(f"tensorflow.{name}")
    except (ImportError, AttributeError):
        return default


def _required(name: str) -> Any:
    if (found := _optional(name)) is None:
        raise ImportError(f"tf_gelu needs {name}, which TensorFlow {tf.__version__} does not have.")
    return found


def _unchanged(function: Handler) -> Handler:
    return function


context = _required("python.eager.context:context")
eager_mode = _required("python.eager.context:eager_mode")
record_operation = _required("python.eager.record:record_operation")
stop_recording = _required("python.eager.record:stop_recording")
op_schema = _required("python.framework.op_def_registry:get")  # what REGISTER_OP made, or None
_gradients = _required("python.framework.ops:gradient_registry._registry")
_in_xla_context = _required("python.ops.control_flow_util:GraphOrParentsInXlaContext")

# A few microseconds of an eager call. The last two are what the generated wrappers use.
EagerTensor = _optional("python.framework.ops:EagerTensor")
execute_eagerly = _optional("python.pywrap_tfe:TFE_Py_FastPathExecute")
thread_state = operator.attrgetter("_thread_local_data")  # of the context
# Faster tracing.
skip_autograph = _optional("python.autograph.impl.api:autograph_artifact", _unchanged)
# Ragged tensors and extension types.
add_dispatch = _optional("python.util.dispatch:add_dispatch_support", _unchanged)
elementwise = _optional("python.util.dispatch:register_unary_elementwise_api", _unchanged)
# Weak types.
WeakTensor = _optional("python.framework.weak_tensor:WeakTensor", ())
keep_weak_type = _optional("python.ops.weak_tensor_ops:weak_tensor_unary_op_wrapper", _unchanged)
# Recomputing under XLA and in the gradients of conds, loops and functions.
_differentiation = _optional("python.ops.gradients_util")
xla_ops = _optional("compiler.tf2xla.ops.gen_xla_ops")
when_finished = _optional("python.eager.polymorphic_function.transform:FUNC_GRAPH_TRANSFORMS")
CAN_EDIT_GRAPHS = (
    hasattr(_differentiation, "_GradientsHelper")
    and hasattr(xla_ops, "xla_optimization_barrier")
    and hasattr(tf.Operation, "_update_input")
    and when_finished is not None
)
# DTensor's eager calls and compiled steps.
_dtensor = _optional("dtensor.python.api")
DTENSOR_DEVICE = "device:CUSTOM"  # it runs only the ops that it has layout rules for
# The kernels under `tf.vectorized_map`.
vectorized = _optional("python.ops.parallel_for.pfor:wrap")
_vectorizers = _optional("python.ops.parallel_for.pfor:_pfor_converter_registry")
# `patch_saved_model` and its fingerprints.
parse_saved_model = _optional("python.saved_model.loader_impl:parse_saved_model")
write_fingerprint = _optional("python.saved_model.fingerprinting_utils:write_fingerprint")
# Frozen graphs without tags.
_freezing = _optional("python.framework.convert_to_constants")
# The traced graphs that `explain()` sees.
after_tracing = _optional(
    "python.eager.polymorphic_function.transform:CONCRETE_FUNCTION_CALLBACKS", []
)
# `compare()`: a trace of each function for each GELU, and the variables that a trace creates.
_trace_keys = _optional("python.eager.polymorphic_function.function_context")
_Function = _optional("python.eager.polymorphic_function.polymorphic_function:Function")
# A line of `python -m tf_gelu`.
_kernels_of = _optional("python.framework.kernels:get_registered_kernels_for_op")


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


def kernel_devices(op: str) -> set[str]:
    return {kernel.device_type for kernel in _kernels_of(op).kernel}


def tracing_for_xla() -> bool:
    """Whether the graph being traced is that of a `jit_compile=True` function, or lies in one."""
    return not tf.executing_eagerly() and _in_xla_context(tf.compat.v1.get_default_graph())


def dtensor_is_in_use() -> bool:
    return getattr(_dtensor, "_dtensor_singleton", None) is not None


def shap_is_tracing() -> bool:
    """Whether SHAP's DeepExplainer has swapped the gradients of stock ops for its own rules."""
    return "shap_Mul" in _gradients


def set_attr(op: tf.Operation, name: str, value: str) -> None:
    op._set_attr(name, tf.compat.v1.AttrValue(s=value.encode()))


def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


@contextlib.contextmanager
def in_context_of(op: tf.Operation) -> Iterator[None]:
    """Makes new ops part of the same XLA or TPU computation as `op`."""
    before = op.graph._get_control_flow_context()
    op.graph._set_control_flow_context(op._control_flow_context)
    try:
        yield
    finally:
        op.graph._set_control_flow_context(before)


@contextlib.contextmanager
def capturing(graph: tf.Graph, substitute: Callable[[tf.Tensor], tf.Tensor]) -> Iterator[None]:
    """While the block runs, a function's graph captures `substitute(x)` in place of each x."""
    capture = graph.capture
    graph.capture = lambda x, *args, **kwargs: capture(substitute(x), *args, **kwargs)
    try:
        yield
    finally:
        del graph.capture


def gradient_override(op: tf.Operation) -> Handler | None:
    return getattr(op, "_gradient_function", None)


def override_gradient(op: tf.Operation, gradient: Handler | None) -> None:
    """Gives one node another gradient function than the registered one. No file stores that."""
    op._gradient_function = gradient


def registered_gradient(op: str) -> Any:
    return _gradients[op]["type"]


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for the length of a block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def without_op_callbacks() -> contextlib.AbstractContextManager[None]:
    return replaced(context(), "invoking_op_callbacks", True)


def separate_traces(key: object) -> contextlib.AbstractContextManager[None]:
    """Within the block, each `tf.function` uses only traces that were made under the same key."""
    make_key = _trace_keys.make_function_context

    def with_key(*args: Any) -> Any:
        found = make_key(*args)
        return found._replace(context=(found.context, key))

    return replaced(_trace_keys, "make_function_context", with_key)


def after_functions_create_variables(callback: Handler) -> contextlib.AbstractContextManager[None]:
    """`callback` gets the variables of a function's first trace, before that function runs."""
    initialize = _Function._initialize_uninitialized_variables

    def initialize_and_report(function: Any, initializers: list[tuple[Any, Any]]) -> None:
        initialize(function, initializers)
        with tf.init_scope():
            callback([variable for variable, _ in initializers])

    return replaced(_Function, "_initialize_uninitialized_variables", initialize_and_report)


def parts_with_values(variable: tf.Variable) -> list[tf.Variable]:
    """The plain, initialized, eager variables that hold a variable's value: one per replica."""
    attributes = vars(variable)  # a variable that wraps others may pass their attributes on
    if "_values" in attributes:
        return [part for value in attributes["_values"] for part in parts_with_values(value)]
    handle = attributes.get("_handle")
    is_plain = isinstance(handle, EagerTensor) and DTENSOR_DEVICE not in handle.device
    return [variable] if is_plain and tf.raw_ops.VarIsInitializedOp(resource=handle) else []


def other_eager_seeds() -> contextlib.AbstractContextManager[None]:
    """After `tf.random.set_seed`, eager random ops draw seeds from a generator. This spares it."""
    is_seeded = hasattr(context(), "_rng")
    return (
        replaced(context(), "_rng", random.Random(0.5)) if is_seeded else contextlib.nullcontext()
    )


def wrap_gradient(op: str, wrap: Callable[[Handler], Handler]) -> None:
    _gradients[op]["type"] = wrap(_gradients[op]["type"])


def wrap_differentiation(wrap: Callable[[Handler], Handler]) -> None:
    """Wraps what traces the gradient of a `src_graph` into the current graph."""
    _differentiation._GradientsHelper = wrap(_differentiation._GradientsHelper)


def wrap_vectorizer(op: str, wrap: Callable[[Any], Handler]) -> None:
    """`wrap` gets TensorFlow's rule for the op, or None."""
    if vectorized and _vectorizers:
        _vectorizers[op] = wrap(_vectorizers.get(op))


def wrap_freezing(wrap: Callable[[Handler], Handler]) -> None:
    """Wraps the step that gives every `convert_variables_to_constants` function its GraphDef."""
    if step := getattr(_freezing, "_replace_variables_by_constants", None):
        _freezing._replace_variables_by_constants = wrap(step)

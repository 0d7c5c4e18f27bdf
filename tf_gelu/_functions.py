"""The public functions: they check their arguments and hand them to an op."""

from typing import Any

import tensorflow as tf

from tf_gelu._dispatch import run
from tf_gelu._formulas import FORMS
from tf_gelu._private import dispatch, is_keras_symbol
from tf_gelu._stock import TYPES

_FORM_NAMES: dict[object, str] = {False: "none", None: "none", True: "tanh"}
_FORM_NAMES.update({form: form for form in FORMS})


def form_name(approximate: object) -> str:
    try:
        return _FORM_NAMES[approximate]
    except (KeyError, TypeError):
        allowed = ", ".join(map(repr, [False, True, *FORMS]))
        raise ValueError(
            f"`approximate` must be one of {allowed}. Received: {approximate!r}"
        ) from None


def _floating(x: Any, name: str, like: tf.Tensor | None = None) -> tf.Tensor:
    """`x` as a tensor. A Python number or list takes the type of `like`."""
    if not isinstance(x, tf.Tensor):
        if is_keras_symbol(x):  # tf_keras would convert it, and then record our raw op in the model
            raise TypeError(f"`{name}` is a KerasTensor. Call this function inside a layer.")
        hint = None if like is None or hasattr(x, "dtype") else like.dtype
        x = tf.convert_to_tensor(x, dtype_hint=hint, name=name)
    if x.dtype not in TYPES:
        raise ValueError(
            f"`{name}.dtype` must be a floating point type: float16, bfloat16, float32 or float64. "
            f"Received: {x.dtype.name}"
        )
    if like is not None and x.dtype != like.dtype:
        raise ValueError(
            f"Both operands must have one type. Received: {like.dtype.name} and {x.dtype.name}"
        )
    return x


@dispatch.register_unary_elementwise_api
@dispatch.add_dispatch_support
def gelu(features: Any, approximate: bool | str = False, name: str | None = None) -> tf.Tensor:
    """The Gaussian error linear unit, as a drop-in for `tf.nn.gelu`.

    Args:
      features: A float16, bfloat16, float32 or float64 tensor, dense or ragged.
      approximate: `False` or `"none"` for x * Phi(x), `True` or `"tanh"` for the tanh form, or
        `"quick"` for x * sigmoid(1.702 x).
      name: A name for the operation.

    Raises:
      ValueError: For any other type or form.
    """
    return run("Gelu", form_name(approximate), _floating(features, "features"), name=name)[0]


def gelu_tanh(x: Any) -> tf.Tensor:
    """The tanh form, under a name that Keras can save."""
    return gelu(x, "tanh")


def gelu_quick(x: Any) -> tf.Tensor:
    """The quick form, under a name that Keras can save."""
    return gelu(x, "quick")


@dispatch.add_dispatch_support
def geglu(
    gate: Any, value: Any, approximate: bool | str = False, name: str | None = None
) -> tf.Tensor:
    """`gelu(gate, approximate) * value` in one pass.

    Raises:
      ValueError: If the operands differ in type or shape. Nothing is broadcast.
    """
    if isinstance(gate, tf.RaggedTensor) != isinstance(value, tf.RaggedTensor):
        raise ValueError("`gate` and `value` must both be ragged, or neither.")
    if isinstance(gate, tf.RaggedTensor):
        return tf.ragged.map_flat_values(geglu, gate, value, approximate, name)
    gate = _floating(gate, "gate")
    value = _floating(value, "value", like=gate)
    check_same_shape(gate.shape, value.shape)
    return run("Geglu", form_name(approximate), gate, value, name=name)[0]


def check_same_shape(gate: Any, value: Any) -> None:
    if not tf.TensorShape(gate).is_compatible_with(value):
        raise ValueError(f"`gate` and `value` must have one shape. Received: {gate} and {value}")


@dispatch.add_dispatch_support
def bias_gelu(
    features: Any, bias: Any, approximate: bool | str = False, name: str | None = None
) -> tf.Tensor:
    """`gelu(features + bias, approximate)` in one pass, with `bias` along the last axis.

    Raises:
      ValueError: If the types differ, or `bias` is not a vector as long as that axis.
    """
    if isinstance(features, tf.RaggedTensor):
        if features.flat_values.shape.rank == 1:
            raise ValueError(f"The last axis of `features` is ragged. Received: {features.shape}")
        return tf.ragged.map_flat_values(bias_gelu, features, bias, approximate, name)
    features = _floating(features, "features")
    bias = _floating(bias, "bias", like=features)
    if features.shape.rank == 0 or not bias.shape.is_compatible_with([features.shape[-1]]):
        raise ValueError(
            "`bias` must be a vector as long as the last axis of `features`. "
            f"Received: features {features.shape} and bias {bias.shape}"
        )
    return run("BiasGelu", form_name(approximate), features, bias, name=name)[0]

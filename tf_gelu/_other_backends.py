"""The functions in `keras.ops`, for Keras 3 on JAX, PyTorch or another backend."""

import sys
from typing import Any

from tf_gelu._forms import FORMS
from tf_gelu._functions import check_bias_shape, check_same_shape, form_name


def owns(x: object) -> bool:
    """Whether Keras is on another backend than TensorFlow, and `x` is a tensor of that backend."""
    keras = sys.modules.get("keras")
    return bool(keras and keras.backend.backend() != "tensorflow" and keras.ops.is_tensor(x))


def gelu(features: Any, approximate: Any, name: str | None = None) -> Any:
    from keras import ops

    form = form_name(approximate)
    # Beyond this limit GELU is ReLU in every type, and at infinity the formulas can give NaN.
    far = ops.abs(features) > FORMS[form].limits[1]
    x = ops.where(far, 0, features)
    y = x * ops.sigmoid(1.702 * x) if form == "quick" else ops.gelu(x, form == "tanh")
    return ops.where(far, ops.relu(features), y)


def geglu(gate: Any, value: Any, approximate: Any, name: str | None = None) -> Any:
    from keras import ops

    value = ops.convert_to_tensor(value)
    check_same_shape(tuple(gate.shape), tuple(value.shape))
    return gelu(gate, approximate) * value


def bias_gelu(features: Any, bias: Any, approximate: Any, name: str | None = None) -> Any:
    from keras import ops

    bias = ops.convert_to_tensor(bias)
    check_bias_shape(tuple(features.shape), tuple(bias.shape))
    return gelu(features + bias, approximate)

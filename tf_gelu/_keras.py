"""The Keras layers, and the names under which layers and functions are saved."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_gelu._functions import check_same_shape, form_name, geglu, gelu, gelu_quick, gelu_tanh
from tf_gelu._private import dispatch

keras = tf.keras  # Keras 3, or tf_keras under TF_USE_LEGACY_KERAS=1

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"tf_gelu needs the TensorFlow backend of Keras, not '{keras.backend.backend()}'. "
        "Run `export KERAS_BACKEND=tensorflow` before starting Python."
    )

_register = keras.utils.register_keras_serializable(package="tf_gelu")
for _function in (gelu, gelu_tanh, gelu_quick):
    _register(_function)


class _Activation(keras.layers.Layer):  # type: ignore[name-defined]
    def __init__(self, approximate: bool | str = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        form_name(approximate)  # fails here, not at the first call
        self.approximate = approximate if isinstance(approximate, str) else bool(approximate)
        self.supports_masking = True

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "approximate": self.approximate}


@_register
class GELU(_Activation):
    """Applies `tf_gelu.gelu` in the form that `approximate` names."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return gelu(inputs, self.approximate)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


@_register
class GeGLU(_Activation):
    """Applies `tf_gelu.geglu` to `[gate, value]`. A step that either masks is masked."""

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return geglu(*self._pair(inputs), approximate=self.approximate)

    def compute_output_shape(self, input_shape: Any) -> Any:
        gate, value = self._pair(input_shape)
        check_same_shape(gate, value)
        return gate

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        masks = [m for m in mask or () if m is not None]
        if len(masks) < 2:
            return masks[0] if masks else None
        return masks[0] & masks[1]

    @staticmethod
    def _pair(inputs: Any) -> Sequence[Any]:
        two = isinstance(inputs, list | tuple) and len(inputs) == 2
        if not two or isinstance(inputs[0], int | None):  # the shape of a single matrix
            raise ValueError(f"GeGLU takes a list [gate, value]. Received: {inputs}")
        return list(inputs)


# In a Functional model a function becomes its layer.
_Symbolic = type(keras.Input((), name="probe"))


@dispatch.dispatch_for_types(gelu, _Symbolic)
def _gelu_of_symbolic(
    features: Any, approximate: bool | str = False, name: str | None = None
) -> Any:
    return GELU(approximate, dtype=features.dtype)(features)


@dispatch.dispatch_for_types(geglu, _Symbolic)
def _geglu_of_symbolic(
    gate: Any, value: Any, approximate: bool | str = False, name: str | None = None
) -> Any:
    return GeGLU(approximate, dtype=gate.dtype)([gate, value])

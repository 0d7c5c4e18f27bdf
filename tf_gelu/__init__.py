"""Fused GELU kernels for TensorFlow, with a measured error bound."""

from tf_gelu import _gradients, _onnx, _vectorize, raw_ops  # noqa: F401  (they register themselves)
from tf_gelu._functions import bias_gelu, geglu, gelu, gelu_quick, gelu_tanh
from tf_gelu._keras import GELU, GeGLU
from tf_gelu._patch import patch
from tf_gelu._runtime import count_kernels

__version__ = "0.1.0"

__all__ = [
    "GELU",
    "GeGLU",
    "bias_gelu",
    "count_kernels",
    "geglu",
    "gelu",
    "gelu_quick",
    "gelu_tanh",
    "patch",
    "raw_ops",
]

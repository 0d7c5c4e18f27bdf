"""The registered ops, called with keywords like `tf.raw_ops`.

They put the custom op itself into a graph, so XLA and exports cannot take it, and they raise
`RuntimeError` where the library is missing. `tf_gelu.gelu` and its neighbours have no such limits.
"""

from collections.abc import Callable
from typing import Any

from tf_gelu import _library
from tf_gelu._ops import OPS

__all__ = list(OPS)


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in OPS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_library.module, name) if _library.module else _unavailable


def __dir__() -> list[str]:
    return __all__


def _unavailable(**_: Any) -> None:
    raise _library.NoKernelsError(f"tf_gelu.raw_ops needs the kernels. {_library.failure}")

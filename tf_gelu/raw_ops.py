"""The registered ops, called with keywords like `tf.raw_ops`.

They put the custom op itself into a graph, so XLA and exports cannot take it, and they raise
`RuntimeError` where the library is missing. `tf_gelu.gelu` and its neighbours have no such limits.
"""

from collections.abc import Callable
from typing import Any

from tf_gelu._core.table import OPS
from tf_gelu._runtime import library

__all__ = list(OPS)


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in OPS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(library.module, name) if library.module else _unavailable


def __dir__() -> list[str]:
    return __all__


def _unavailable(**_: Any) -> None:
    raise library.NoKernelsError(f"tf_gelu.raw_ops needs the kernels. {library.failure}")

"""Routes tf.nn.gelu, and with it Keras's own GELU, to tf_gelu.gelu."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_gelu._functions import gelu
from tf_gelu._private import is_keras_symbol

_MODULES = (tf.nn, tf.compat.v2.nn)  # tf_keras uses the second
_lock = threading.Lock()
_active: set["Patch"] = set()
_originals: list[Callable[..., Any]] = []


def _stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    """Bears the original's name, and leaves it Keras's symbols, so no file mentions tf_gelu."""

    @functools.wraps(original)
    def routed(features: Any, approximate: bool | str = False, name: str | None = None) -> Any:
        return (original if is_keras_symbol(features) else gelu)(features, approximate, name)

    return routed


class Patch:
    """One use of `patch()`. The original returns once every use is undone, in any order."""

    def __init__(self) -> None:
        with _lock:
            if not _active:
                _originals[:] = [module.gelu for module in _MODULES]
                for module in _MODULES:
                    module.gelu = _stand_in(module.gelu)
            _active.add(self)

    def undo(self) -> None:
        with _lock:
            if _active == {self}:
                for module, original in zip(_MODULES, _originals, strict=True):
                    module.gelu = original
            _active.discard(self)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch() -> Patch:
    """Makes `tf.nn.gelu`, `keras.ops.gelu` and `activation="gelu"` run the fused kernels.

    Use it in a `with` statement, or call `.undo()` on the result. It holds for all threads. A
    function keeps the GELU that it was traced with, so patch before the first `fit` or `predict`.
    """
    return Patch()

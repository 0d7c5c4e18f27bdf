"""Loads the library that was built for the running TensorFlow."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_gelu import _private

FOLDER = Path(__file__).parent

# Each op's operands and number of results, in the order of cc/math/call.h.
OPS = {
    "Gelu": (1, 1),
    "GeluGrad": (2, 1),
    "GeluGradGrad": (3, 2),
    "Geglu": (2, 1),
    "GegluGrad": (3, 2),
    "BiasGelu": (2, 1),
    "BiasGeluGrad": (3, 2),
}

LIBRARIES = {
    path.stem.removeprefix("kernels-tf"): path for path in sorted(FOLDER.glob("kernels-tf*.so"))
}


def _load() -> Any:
    if not LIBRARIES:
        raise ImportError(
            f"tf_gelu was imported from {FOLDER}, a checkout that has not been built. Run "
            f"`pip install -e {FOLDER.parent}`, or leave that folder to use an installed copy."
        )
    # A library for another minor version may well load, and then crash.
    running = ".".join(tf.__version__.split(".")[:2])
    if running not in LIBRARIES:
        raise ImportError(
            f"tf_gelu was built for TensorFlow {', '.join(LIBRARIES)}, but this is TensorFlow "
            f"{tf.__version__}. Rebuild it in its source folder with "
            "`pip install --force-reinstall --no-deps --no-cache-dir .`"
        )
    # Two registrations of one name load silently, and fail at the first call.
    if taken := [op for op in OPS if _private.is_registered(op)]:
        raise ImportError(
            f"Another library has already registered the op {', '.join(taken)}, as deepmd-kit "
            "does. One process can hold only one of them: do not import that library here, or "
            "remove it with `pip uninstall`."
        )
    return tf.load_op_library(str(LIBRARIES[running]))


library = _load()

"""Loads the compiled library. Where that cannot be done, tf_gelu warns once and runs stock ops."""

import platform
import warnings
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_gelu._runtime import internals

FOLDER = Path(__file__).parents[1]

# The library files by the minor version of TensorFlow that each was built for.
FILES = {
    path.stem.removeprefix("kernels-tf"): path for path in sorted(FOLDER.glob("kernels-tf*.so"))
}

_REBUILD = (
    "To build them for this TensorFlow, run "
    "`pip install --force-reinstall --no-deps --no-cache-dir .` in the source folder."
)


class NoKernelsError(RuntimeError):
    """The library cannot be used. The message gives the cause and the remedy."""


def library_path() -> Path:
    """The library file for the running TensorFlow, for programs that load it themselves.

    Raises:
      RuntimeError: If this installation has none.
    """
    if platform.system() != "Linux":
        raise NoKernelsError(f"The kernels need Linux, and this is {platform.system()}.")
    if not FILES and (FOLDER.parent / "setup.py").exists():
        raise NoKernelsError(
            f"It was imported from {FOLDER}, a checkout that has not been built. Run "
            f"`pip install -e {FOLDER.parent}`, or leave that folder to use an installed copy."
        )
    if not FILES:
        raise NoKernelsError(f"It was installed without its kernels. {_REBUILD}")
    # A library for another minor version, or for a nightly build, may well load and then crash.
    running = ".".join(tf.__version__.split(".")[:2])
    if running not in FILES or "dev" in tf.__version__:
        raise NoKernelsError(
            f"Its kernels were built for TensorFlow {', '.join(FILES)}, but this is TensorFlow "
            f"{tf.__version__}. {_REBUILD}"
        )
    return FILES[running]


def _load(ops: list[str]) -> Any:
    path = library_path()
    # Two registrations of one name load silently, and fail at the first call.
    if taken := [op for op in ops if internals.op_schema(op)]:
        raise NoKernelsError(
            f"Another library has already registered the op {', '.join(taken)}, as deepmd-kit "
            "does. To get the kernels, do not import that library in this process."
        )
    try:
        return tf.load_op_library(str(path))
    except tf.errors.NotFoundError as error:  # such as an undefined symbol
        raise NoKernelsError(
            f"Its kernels do not fit this build of TensorFlow ({error.message}). {_REBUILD}"
        ) from None


# What `load` found: the module of wrappers that TensorFlow generates, or why there is none.
module: Any = None
failure = ""


def warn_of_two_tensorflows() -> None:
    """An installer that cannot see the environment may have added `tensorflow` for our sake."""
    site = Path(tf.__file__).parents[1]
    records = [*site.glob("tensorflow*.dist-info/RECORD"), *site.glob("tf_nightly*/RECORD")]
    owners = [r.parent.stem for r in records if b"\ntensorflow/__init__.py," in r.read_bytes()]
    if len(owners) > 1:
        warnings.warn(
            f"{' and '.join(sorted(owners))} share one folder, so one has overwritten the other. "
            "Uninstall both and install the one that you want. tf_gelu's docs/install.md shows how "
            "to keep an installer from adding `tensorflow` again.",
            stacklevel=2,
        )


def load(ops: list[str]) -> None:
    """Loads the library, which registers `ops`, their kernels and the graph pass."""
    global module, failure
    try:
        module = _load(ops)
    except NoKernelsError as error:
        failure = str(error)
        warnings.warn(f"tf_gelu runs stock ops. {failure}", stacklevel=2)

"""Finds the TensorFlow that is installed, whichever distribution it came from."""

import dataclasses
import importlib.metadata
import sys
from pathlib import Path

from build_support.config import CONFIG, CannotBuild

OLDEST, NEWEST = CONFIG.TENSORFLOW_VERSIONS[0], CONFIG.TENSORFLOW_VERSIONS[-1]
SUPPORTED_TENSORFLOW = f"tensorflow>={OLDEST},<2.{int(NEWEST.removeprefix('2.')) + 1}"


@dataclasses.dataclass
class TensorFlow:
    distribution: str  # such as tensorflow, tensorflow-cpu, tensorflow-rocm or tf-nightly
    version: str
    folder: str

    @property
    def minor(self) -> str:
        return ".".join(self.version.split(".")[:2])

    @property
    def metadata(self) -> str:
        """A file that disappears when another version or distribution is installed."""
        info = f"{self.distribution.replace('-', '_')}-{self.version}.dist-info"
        return str(Path(self.folder).parent / info / "METADATA")

    @property
    def flags(self) -> list[str]:
        return [
            f"-isystem{self.folder}/include",
            f"-fmacro-prefix-map={self.folder}/include/=",  # keeps that path out of the library
            # No source reads this. It makes an upgrade in place invalidate the cached objects.
            f"-DTF_GELU_BUILT_FOR={self.version}",
        ]

    @property
    def library(self) -> str:
        """The file name under which the loader looks for kernels built against this version."""
        return f"kernels-tf{self.minor}.so"

    def check_supported(self) -> None:
        # The C++ interface of a nightly build can change from one day to the next.
        if self.minor not in CONFIG.TENSORFLOW_VERSIONS or "dev" in self.version:
            raise CannotBuild(
                f"the kernels need a TensorFlow release from {OLDEST} to {NEWEST}, "
                f"but this is {self.distribution} {self.version}."
            )


def find_tensorflow(path: list[str]) -> TensorFlow | None:
    """The distribution that `import tensorflow` would load from these folders, not imported."""
    for folder in path:
        if not Path(folder, "tensorflow/__init__.py").exists():
            continue
        for found in importlib.metadata.distributions(path=[folder]):
            if "tensorflow/__init__.py" in map(str, found.files or []):
                name = found.name.replace("_", "-")
                return TensorFlow(name, found.version, str(Path(folder, "tensorflow").absolute()))
    return None


def require_tensorflow(path: list[str]) -> TensorFlow:
    """A TensorFlow that the kernels can be built against."""
    tensorflow = find_tensorflow(path)
    if not tensorflow:
        remedy = f"Run: pip install '{SUPPORTED_TENSORFLOW}'"
        raise CannotBuild(f"{sys.executable} has no TensorFlow. {remedy}")
    tensorflow.check_supported()
    return tensorflow

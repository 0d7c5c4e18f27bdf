"""Builds the library against the TensorFlow of the environment that pip installs into."""

import json
import subprocess
import sys
from pathlib import Path

import setuptools
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from build_support import compiler, toolchain

# pip hides that environment from the build through PYTHON* variables, which -E ignores.
SHOW_PATH = [sys.executable, "-E", "-c", "import json, sys; print(json.dumps(sys.path))"]
PATH = sys.path + json.loads(subprocess.check_output(SHOW_PATH))
TENSORFLOW = toolchain.find_tensorflow(PATH)


class BuildLibrary(build_ext):
    def run(self) -> None:
        folder = (
            toolchain.ROOT if self.editable_mode or self.inplace else Path(self.build_lib)
        ) / "tf_gelu"
        for stale in folder.glob("kernels-*.so"):
            stale.unlink()
        compiler.build_library(toolchain.require_tensorflow(PATH), folder)


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        python, abi, platform = toolchain.wheel_tag().split("-")
        return python, abi, platform


class BinaryDistribution(setuptools.Distribution):
    def has_ext_modules(self) -> bool:
        return True


setuptools.setup(
    distclass=BinaryDistribution,
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": PlatformWheel},
    setup_requires=[] if TENSORFLOW else [toolchain.ANY_TENSORFLOW],
    install_requires=["numpy", TENSORFLOW.requirement if TENSORFLOW else toolchain.ANY_TENSORFLOW],
)

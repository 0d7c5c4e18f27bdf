"""Builds the library against the TensorFlow of the environment that pip installs into.

Where that cannot be done, the package is installed without a library and runs on stock ops.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import setuptools
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from build_support import compiler, toolchain
from build_support.config import CONFIG, ROOT, CannotBuild, switch
from build_support.installed_tensorflow import (
    SUPPORTED_TENSORFLOW,
    find_tensorflow,
    require_tensorflow,
)

# pip hides that environment from the build through PYTHON* variables, which -E ignores.
SHOW_PATH = [sys.executable, "-E", "-c", "import json, sys; print(json.dumps(sys.path))"]
PATH = sys.path + json.loads(subprocess.check_output(SHOW_PATH))
TENSORFLOW = find_tensorflow(PATH)


def go_on_without_kernels(error: CannotBuild) -> None:
    if switch("TF_GELU_KERNELS") or switch("TF_GELU_CUDA"):
        raise error
    print(f"{error}\ntf_gelu: installing without kernels, to run on stock ops.", file=sys.stderr)


def should_build_kernels() -> bool:
    if switch("TF_GELU_KERNELS") is False:
        return False
    try:
        toolchain.find_cxx()
        if TENSORFLOW:
            TENSORFLOW.check_supported()
    except CannotBuild as error:
        go_on_without_kernels(error)
        return False
    return True


WITH_KERNELS = should_build_kernels()


def user_has_tensorflow() -> bool:
    """Whether a TensorFlow was found that this build has not asked for itself.

    An installer runs this file several times in one build environment. It adds what the first run
    asks for, so that run leaves a note for the others.
    """
    note, this_build = ROOT / "build/asked-for-tensorflow", f"{os.getppid()} {setuptools.__file__}"
    if not TENSORFLOW:
        note.parent.mkdir(exist_ok=True)
        with note.open("a") as file:
            print(this_build, file=file)
    return not (note.exists() and this_build in note.read_text().splitlines())


class BuildLibrary(build_ext):
    def run(self) -> None:
        folder = (ROOT if self.editable_mode or self.inplace else Path(self.build_lib)) / "tf_gelu"
        for stale in folder.glob("kernels-*.so"):
            stale.unlink()
        try:
            compiler.build_library(require_tensorflow(PATH), folder)
        except CannotBuild as error:
            go_on_without_kernels(error)


class Wheel(bdist_wheel):
    def run(self) -> None:
        # setuptools would also pack what an earlier build left there, such as a deleted module.
        shutil.rmtree(self.get_finalized_command("build").build_lib, ignore_errors=True)
        super().run()

    def get_tag(self) -> tuple[str, str, str]:
        """The library does not use Python's ABI, so one wheel serves every Python 3."""
        return "py3", "none", super().get_tag()[2]


class Distribution(setuptools.Distribution):
    def has_ext_modules(self) -> bool:
        return WITH_KERNELS


setuptools.setup(
    distclass=Distribution,
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": Wheel},
    setup_requires=[SUPPORTED_TENSORFLOW] if WITH_KERNELS and not TENSORFLOW else [],
    # All TensorFlow distributions write to one folder, so requiring one could overwrite the user's,
    # here or wherever pip's cache takes the wheel. The package runs on stock ops under any version.
    install_requires=CONFIG.DEPENDENCIES + ([] if user_has_tensorflow() else ["tensorflow"]),
)

"""Builds the manylinux wheel, the pure wheel and the sdist in dist/, and checks them.

`nox -s release` runs this in an environment that has its tools and no TensorFlow.
"""

import os
import platform
import shlex
import shutil
import sys
from pathlib import Path

from build_support import compiler, wheel
from build_support.compiler import run
from build_support.config import CONFIG, ROOT, BuildError
from build_support.installed_tensorflow import require_tensorflow

DIST = ROOT / "dist"
WORK = ROOT / "build/release"

PLATFORM = "manylinux_2_27_x86_64"  # the same as TensorFlow's own wheels
CUDA = [f"cuda-{part}=12.8" for part in ("nvcc-impl", "cudart-static", "cudart-dev")]
COMPILERS = [
    "gxx_impl_linux-64=12",
    "sysroot_linux-64=2.17",  # conda-forge's newest glibc that is not above 2.27
    *CUDA,
]
OLD_LIBSTDCXX = "libstdcxx-ng=7"  # has the symbol versions that PLATFORM allows


def conda_environment(name: str, *packages: str) -> Path:
    folder = WORK / name
    run(["micromamba", "create", "-y", "-q", "-p", folder, "-c", "conda-forge", *packages])
    return folder


def use_manylinux_compilers() -> None:
    tools = conda_environment("toolchain", *COMPILERS) / "bin"
    libstdcxx = conda_environment("libstdcxx", "--no-deps", OLD_LIBSTDCXX) / "lib/libstdc++.so.6"
    os.environ["CXX"] = shlex.quote(str(tools / "x86_64-conda-linux-gnu-g++"))
    os.environ["NVCC"] = str(tools / "nvcc")
    os.environ["TF_GELU_CUDA"] = "1"
    os.environ.pop("TF_GELU_CUDA_ARCHS", None)
    # The old libstdc++ is linked dynamically, and the few functions that it lacks statically.
    os.environ["LDFLAGS"] = shlex.join([str(libstdcxx), "-static-libstdc++"])


def build_library(version: str) -> Path:
    """The CPU and CUDA objects do not depend on the version, so they come from the cache."""
    folder = WORK / f"tensorflow-{version}"
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python-version", "3.10"]
    run([*install, "--target", folder, f"tensorflow-cpu=={version}.*"])
    library = compiler.build_library(require_tensorflow([str(folder)]), WORK)
    run(["patchelf", "--remove-rpath", library])  # conda's compiler adds its own folder
    return library


def main() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("micromamba"):
        raise BuildError("a release must be built on Linux on x86-64, with micromamba on PATH.")
    shutil.rmtree(DIST, ignore_errors=True)

    use_manylinux_compilers()
    wheel.pack(WORK, list(map(build_library, CONFIG.TENSORFLOW_VERSIONS)), ["tensorflow"])
    # auditwheel refuses a wheel that needs more than PLATFORM has, and otherwise tags it.
    repair = ["auditwheel", "repair", "--plat", PLATFORM, "--only-plat", "--wheel-dir", str(DIST)]
    run([*repair, "--exclude", "libtensorflow_framework.so.2", WORK / wheel.FILE_NAME])

    os.environ["TF_GELU_KERNELS"] = "0"
    run([sys.executable, "-m", "build", "--quiet", "--outdir", DIST])  # the sdist and pure wheel
    run(["twine", "check", "--strict", *sorted(DIST.iterdir())])


if __name__ == "__main__":
    main()

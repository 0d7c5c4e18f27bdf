"""Finds TensorFlow and the compilers, for pip and Bazel alike. As a script, prints them as JSON."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIG = types.SimpleNamespace(**runpy.run_path(str(ROOT / "build_support/sources.bzl")))


class BuildError(SystemExit):
    """Ends the build with a message and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"tf_gelu: {message}")


def requirement(distribution: str, minors: list[str]) -> str:
    """Admits every patch release from the first of `minors` to the last."""
    major, last = minors[-1].split(".")
    return f"{distribution}>={minors[0]},<{major}.{int(last) + 1}"


ANY_TENSORFLOW = requirement("tensorflow", CONFIG.TENSORFLOW_VERSIONS)


@dataclasses.dataclass
class TensorFlow:
    distribution: str
    version: str
    folder: str

    @property
    def minor(self) -> str:
        return ".".join(self.version.split(".")[:2])

    @property
    def metadata(self) -> str:
        info = f"{self.distribution.replace('-', '_')}-{self.version}.dist-info"
        return str(Path(self.folder).parent / info / "METADATA")

    @property
    def requirement(self) -> str:
        return requirement(self.distribution, [self.minor])

    @property
    def flags(self) -> list[str]:
        # The version is there so that an upgrade in place changes the compiler's command.
        return [f"-isystem{self.folder}/include", f"-DTF_GELU_BUILT_FOR={self.version}"]

    @property
    def library(self) -> str:
        """The file name under which the loader looks for kernels built against it."""
        return f"kernels-tf{self.minor}.so"


def find_tensorflow(path: list[str]) -> TensorFlow | None:
    """The first TensorFlow installed in the given folders. Does not import it."""
    for folder in path:
        for name in ("tensorflow", "tensorflow-cpu"):
            for found in importlib.metadata.distributions(name=name, path=[folder]):
                tensorflow = TensorFlow(name, found.version, str(found.locate_file("tensorflow")))
                if tensorflow.minor not in CONFIG.TENSORFLOW_VERSIONS:
                    wanted = requirement(name, CONFIG.TENSORFLOW_VERSIONS)
                    raise BuildError(
                        f"{name} {found.version} is not supported. Run: pip install '{wanted}'"
                    )
                return tensorflow
    return None


def require_tensorflow(path: list[str]) -> TensorFlow:
    if tensorflow := find_tensorflow(path):
        return tensorflow
    raise BuildError(f"{sys.executable} has no TensorFlow. Run: pip install '{ANY_TENSORFLOW}'")


def find_cxx() -> list[str]:
    if sys.platform != "linux" or platform.machine() not in CONFIG.INSTRUCTION_SETS:
        raise BuildError(f"only Linux on x86-64 or aarch64 is supported, not {platform.platform()}")
    name, *arguments = shlex.split(os.environ.get("CXX") or "c++")
    if path := shutil.which(name):
        return [path, *arguments]
    raise BuildError(
        f"the C++ compiler '{name}' was not found. Install one (apt install g++), or set CXX."
    )


@dataclasses.dataclass
class Cuda:
    nvcc: list[str]
    architecture_flags: list[str]
    include_flags: list[str]
    link_flags: list[str]


def require_cuda() -> Cuda:
    name = os.environ.get("NVCC") or "nvcc"
    path = shutil.which(name, path=os.environ.get("PATH", "") + ":/usr/local/cuda/bin")
    remedy = "Set NVCC to an nvcc of CUDA 12 or later, or TF_GELU_CUDA=0 to build without CUDA."
    if not path:
        raise BuildError(f"'{name}' was not found. {remedy}")
    nvcc = [path, "-ccbin", find_cxx()[0]]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text("static_assert(__CUDACC_VER_MAJOR__ >= 12);\n")
        command = [*nvcc, "-std=c++17", "-c", "probe.cu"]
        trial = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if trial.returncode:
            raise BuildError(f"{path} cannot build the kernels:\n{trial.stderr}{remedy}")
        steps = subprocess.run([*command, "--dryrun"], cwd=folder, capture_output=True, text=True)

    def setting(key: str) -> list[str]:
        return shlex.split(" ".join(re.findall(rf"^#\$ {key}=(.*)", steps.stderr, re.MULTILINE)))

    known = subprocess.check_output([path, "--list-gpu-code"], text=True).split()
    chosen = sorted(map(int, re.findall(r"\d+", os.environ.get("TF_GELU_CUDA_ARCHS", ""))))
    chosen = chosen or [n for n in CONFIG.CUDA_ARCHITECTURES if f"sm_{n}" in known]
    flags = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in chosen]
    flags.append(f"-gencode=arch=compute_{chosen[-1]},code=compute_{chosen[-1]}")
    includes = [flag.replace("-I", "-isystem", 1) for flag in setting("INCLUDES")]
    return Cuda(nvcc, flags, includes, setting("LIBRARIES") + CONFIG.CUDA_LIBRARIES)


def find_cuda() -> Cuda | None:
    """CUDA if TF_GELU_CUDA is 1, none if it is 0, and otherwise if there is a suitable nvcc."""
    switch = os.environ.get("TF_GELU_CUDA", "")
    if switch not in ("", "0", "1"):
        raise BuildError(f"TF_GELU_CUDA is '{switch}', but must be 0, 1 or unset.")
    try:
        return None if switch == "0" else require_cuda()
    except BuildError as error:
        if switch == "1":
            raise
        print(f"{error}\ntf_gelu: building for the CPU only.", file=sys.stderr)
        return None


def version() -> str:
    source = (ROOT / "tf_gelu/__init__.py").read_text()
    return str(re.findall(r'^__version__ = "(.*)"', source, re.MULTILINE)[0])


def wheel_tag() -> str:
    """The library needs no Python ABI."""
    return f"py3-none-linux_{platform.machine()}"


def wheel_name() -> str:
    return f"tf_gelu-{version()}-{wheel_tag()}.whl"


if __name__ == "__main__":
    tensorflow, cuda = require_tensorflow(sys.path), find_cuda()
    facts = {"python": sys.executable, "cxx": find_cxx(), "machine": platform.machine()}
    facts |= {"metadata": tensorflow.metadata}
    facts |= {"library": tensorflow.library, "requirement": tensorflow.requirement}
    facts |= {
        "wheel": wheel_name(),
        "tensorflow": tensorflow.folder,
        "tensorflow_flags": tensorflow.flags,
    }
    print(json.dumps({**facts, "cuda": dataclasses.asdict(cuda) if cuda else {}}))

"""Finds the C++ and CUDA compilers, for pip and Bazel alike."""

import dataclasses
import itertools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from build_support.config import CONFIG, ROOT, BuildError, CannotBuild, switch

__all__ = ["ROOT", "Cuda", "compiler_versions", "find_cuda", "find_cxx", "require_cuda"]

# Names that PyTorch accepts in TORCH_CUDA_ARCH_LIST, with the machine code that serves their cards.
ARCHITECTURE_NAMES = {
    "maxwell": [50],
    "pascal": [60],
    "volta": [70],
    "volta+tegra": [72],
    "turing": [75],
    "ampere": [80],
    "ampere+tegra": [87],
    "ada": [89],
    "hopper": [90],
    "blackwell": [100, 120],
}


def find_cxx() -> list[str]:
    if sys.platform != "linux" or platform.machine() not in CONFIG.INSTRUCTION_SETS:
        system = f"{sys.platform} on {platform.machine()}"
        raise CannotBuild(f"the kernels need Linux on x86-64 or aarch64, but this is {system}.")
    chosen = shlex.split(os.environ.get("CXX", ""))
    name, *arguments = chosen or ["c++"]
    if path := shutil.which(name):
        return [path, *arguments]
    error = BuildError if chosen else CannotBuild
    raise error(
        f"the C++ compiler '{name}' was not found. Install one (apt install g++), or set CXX."
    )


def programs(command: list[str]) -> list[str]:
    """The compiler that a command runs, after any launcher, as in "ccache g++"."""
    return list(itertools.takewhile(lambda word: not word.startswith("-"), command))


def compiler_versions(command: list[str]) -> str:
    """What a command's compiler prints for --version, and for nvcc its host compiler too."""
    compilers = [programs(command)]
    if "-ccbin" in command:
        compilers.append([command[command.index("-ccbin") + 1]])
    return "".join(
        subprocess.run([*compiler, "--version"], capture_output=True, text=True).stdout
        for compiler in compilers
    )


def requested_architectures() -> list[int]:
    """The architectures in TF_GELU_CUDA_ARCHS, ascending, with 8.6 as 86.

    The suffixes +PTX, a and f are accepted and have no effect: the newest architecture always gets
    PTX, and the kernels use no instruction that is specific to one architecture.
    """
    architectures: set[int] = set()
    for word in re.findall(r"[^,;\s]+", os.environ.get("TF_GELU_CUDA_ARCHS", "")):
        name = word.lower().removesuffix("+ptx")
        if name in ARCHITECTURE_NAMES:
            architectures.update(ARCHITECTURE_NAMES[name])
        elif number := re.fullmatch(r"(?:sm_|compute_)?([3-9]|[12]\d)\.?(\d)[af]?", name):
            architectures.add(int(number[1] + number[2]))
        else:
            raise BuildError(
                f"TF_GELU_CUDA_ARCHS has '{word}', which is not a CUDA architecture. "
                "Write a list such as 8.0,9.0 or 80,90 or Ampere,Hopper."
            )
    return sorted(architectures)


def architecture_flags(nvcc: str, requested: list[int]) -> list[str]:
    """Asks for machine code for each architecture, and PTX for the newest."""
    listing = subprocess.check_output([nvcc, "--list-gpu-code"], text=True)
    known = sorted(set(map(int, re.findall(r"sm_(\d+)", listing))))
    if unknown := [n for n in requested if n not in known]:
        raise BuildError(
            f"TF_GELU_CUDA_ARCHS asks for sm_{unknown[0]}, but {nvcc} knows only "
            f"{', '.join(map(str, known))}. Choose from those, or set NVCC to another nvcc."
        )
    chosen = requested or [n for n in CONFIG.CUDA_ARCHITECTURES if n in known]
    flags = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in chosen]
    return [*flags, f"-gencode=arch=compute_{chosen[-1]},code=compute_{chosen[-1]}"]


@dataclasses.dataclass
class Cuda:
    nvcc: list[str]
    architecture_flags: list[str]
    include_flags: list[str]
    link_flags: list[str]


def require_cuda() -> Cuda:
    requested = requested_architectures()
    name = os.environ.get("NVCC") or "nvcc"
    path = shutil.which(name, path=os.environ.get("PATH", "") + ":/usr/local/cuda/bin")
    remedy = "Set NVCC to an nvcc of CUDA 12 or later, or TF_GELU_CUDA=0 to build without CUDA."
    if not path:
        raise CannotBuild(f"'{name}' was not found. {remedy}")
    nvcc = [path, "-ccbin", programs(find_cxx())[-1]]  # nvcc cannot take a launcher
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text("static_assert(__CUDACC_VER_MAJOR__ >= 12);\n")
        command = [*nvcc, "-std=c++17", "-c", "probe.cu"]
        trial = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if trial.returncode:
            raise CannotBuild(f"{path} cannot build the kernels:\n{trial.stderr}{remedy}")
        # A dry run prints nvcc's own settings, which say where its headers and libraries are.
        steps = subprocess.run([*command, "--dryrun"], cwd=folder, capture_output=True, text=True)

    def setting(key: str) -> list[str]:
        return shlex.split(" ".join(re.findall(rf"^#\$ {key}=(.*)", steps.stderr, re.MULTILINE)))

    includes = [flag.replace("-I", "-isystem", 1) for flag in setting("INCLUDES")]
    libraries = setting("LIBRARIES") + CONFIG.CUDA_LIBRARIES
    return Cuda(nvcc, architecture_flags(path, requested), includes, libraries)


def find_cuda() -> Cuda | None:
    """CUDA if TF_GELU_CUDA is 1, none if it is 0, and otherwise if there is a suitable nvcc."""
    wanted = switch("TF_GELU_CUDA")
    try:
        return None if wanted is False else require_cuda()
    except CannotBuild as error:
        if wanted:
            raise
        print(f"{error}\ntf_gelu: building for the CPU only.", file=sys.stderr)
        return None

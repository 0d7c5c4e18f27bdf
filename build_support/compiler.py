"""Compiles the library for pip and make, with a cache of object files in build/objects.

As a script, it builds for this Python's TensorFlow, and leaves the library in tf_gelu/.
"""

import concurrent.futures
import dataclasses
import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

from build_support import toolchain
from build_support.config import CONFIG, ROOT, CannotBuild, switch
from build_support.installed_tensorflow import TensorFlow, require_tensorflow

OBJECTS = ROOT / "build/objects"
STRICT = bool(switch("TF_GELU_WERROR"))


def run(command: Sequence[str | Path]) -> None:
    if subprocess.run(command, cwd=ROOT).returncode:
        raise CannotBuild(f"this command failed: {shlex.join(map(str, command))}")


def with_headers(source: Path) -> str:
    """The text of a file and of our headers that it includes."""
    text = source.read_text(encoding="utf-8")
    headers = re.findall(r'^#include "((?:cc|verify)/.*)"', text, re.MULTILINE)
    return text + "".join(with_headers(ROOT / header) for header in headers)


def compile_object(command: list[str]) -> Path:
    """Compiles the source that ends `command`, unless the cache already has the result."""
    source = ROOT / command[-1]
    inputs = [command, toolchain.compiler_versions(command), with_headers(source)]
    digest = hashlib.sha256(repr(inputs).encode())
    target = OBJECTS / f"{source.stem}-{digest.hexdigest()[:16]}.o"
    if not target.exists():
        sys.stderr.write(f"compiling {command[-1]}\n")  # print() would mix the threads' lines
        OBJECTS.mkdir(parents=True, exist_ok=True)
        unfinished = OBJECTS / f"{uuid.uuid4().hex}.o"
        run([*command, "-c", "-o", unfinished])
        unfinished.rename(target)
    return target


@dataclasses.dataclass
class Compiler:
    cxx: list[str] = dataclasses.field(default_factory=toolchain.find_cxx)
    machine: str = platform.machine()
    flags: Sequence[str] = ()

    def command(self, source: str, *flags: str) -> list[str]:
        strict = CONFIG.STRICT_CXX_FLAGS * STRICT
        return [*self.cxx, *CONFIG.CXX_FLAGS, *strict, *self.flags, *flags, source]

    def cpu_commands(self) -> list[list[str]]:
        loops = [
            self.command(CONFIG.LOOP_SOURCE, f"-DTF_GELU_LOOP=Loop_{name}", *flags)
            for name, flags in CONFIG.INSTRUCTION_SETS[self.machine].items()
        ]
        return loops + [self.command(source) for source in CONFIG.CPU_SOURCES]

    def link(self, commands: list[list[str]], target: Path, *flags: str) -> Path:
        """Runs the compile commands, and links their objects into `target`."""
        # At most four at once, since a source with TensorFlow's headers needs nearly a gigabyte.
        with concurrent.futures.ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            objects = list(pool.map(compile_object, commands))
        target.parent.mkdir(parents=True, exist_ok=True)
        run([*self.cxx, *self.flags, *objects, *flags, "-o", target.resolve()])
        return target


def cuda_command(cuda: toolchain.Cuda) -> list[str]:
    strict = CONFIG.STRICT_NVCC_FLAGS * STRICT
    return [*cuda.nvcc, *CONFIG.NVCC_FLAGS, *strict, *cuda.architecture_flags, CONFIG.CUDA_SOURCE]


def build_library(tensorflow: TensorFlow, folder: Path) -> Path:
    compiler, cuda = Compiler(), toolchain.find_cuda()
    flags = [*CONFIG.TENSORFLOW_FLAGS, *tensorflow.flags]
    commands, libraries = [], [f"-L{tensorflow.folder}", *CONFIG.TENSORFLOW_LIBRARIES]
    if cuda:
        flags.append("-DTF_GELU_CUDA")
        commands, libraries = [cuda_command(cuda)], cuda.link_flags + libraries
    sources = sorted(path for pattern in CONFIG.OP_SOURCES for path in ROOT.glob(pattern))
    commands += [compiler.command(str(path.relative_to(ROOT)), *flags) for path in sources]
    commands += compiler.cpu_commands()
    link_flags = [*CONFIG.LINK_FLAGS, f"-Wl,--version-script={CONFIG.EXPORTS}"]
    link_flags += [*shlex.split(os.environ.get("LDFLAGS", "")), *libraries]
    return compiler.link(commands, folder / tensorflow.library, *link_flags)


if __name__ == "__main__":
    build_library(require_tensorflow(sys.path), ROOT / "tf_gelu")

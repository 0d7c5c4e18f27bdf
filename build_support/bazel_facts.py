"""Prints what Bazel needs to know about this Python, its TensorFlow and the compilers, as JSON."""

import dataclasses
import json
import platform
import sys
from typing import Any

from build_support import toolchain, wheel
from build_support.installed_tensorflow import require_tensorflow


def facts() -> dict[str, Any]:
    tensorflow = require_tensorflow(sys.path)
    cxx, cuda = toolchain.find_cxx(), toolchain.find_cuda()
    compilers = [cxx, cuda.nvcc] if cuda else [cxx]
    return {
        "python": sys.executable,
        "machine": platform.machine(),
        "cxx": cxx,
        "cuda": dataclasses.asdict(cuda) if cuda else {},
        "compiler_versions": "".join(map(toolchain.compiler_versions, compilers)),
        "tensorflow": tensorflow.folder,
        "tensorflow_flags": tensorflow.flags,
        "library": tensorflow.library,
        "wheel": wheel.FILE_NAME,
        "files_to_watch": [tensorflow.metadata, *(compiler[0] for compiler in compilers)],
    }


if __name__ == "__main__":
    print(json.dumps(facts()))

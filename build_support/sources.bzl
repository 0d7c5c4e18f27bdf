"""What is compiled, and with which flags.

This file is valid both as Starlark and as Python: BUILD loads it, and config.py runs it.
"""

TENSORFLOW_VERSIONS = ["2.19", "2.20", "2.21", "2.22"]

# What the package imports, apart from TensorFlow. TensorFlow 2.22 accepts NumPy 2.6.0, but cannot be
# imported with it.
DEPENDENCIES = ["numpy!=2.6.0", "wrapt"]

OP_SOURCES = ["cc/graph/*.cc", "cc/ops/*.cc"]  # glob patterns; only these files include TensorFlow
CPU_SOURCES = ["cc/cpu/instruction_sets.cc", "cc/cpu/look_up.cc", "cc/cpu/row_table.cc", "cc/cpu/run.cc"]
LOOP_SOURCE = "cc/cpu/loops.cc"  # compiled once per instruction set
CUDA_SOURCE = "cc/cuda/launch.cu"
EXPORTS = "cc/ops/exports.lds"

INSTRUCTION_SETS = {
    "x86_64": {
        "sse2": [],
        "avx2": ["-mavx2", "-mfma", "-mf16c"],
        "avx512": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mf16c"],
    },
    "aarch64": {"neon": []},
}

# The default build has machine code for each of these that nvcc knows. That code also runs on later
# desktop cards of the same major version.
CUDA_ARCHITECTURES = [60, 70, 75, 80, 90, 100, 120]

# The error bounds assume that only the fused multiply-adds written in the source are fused, hence
# -ffp-contract=off and -fmad=false.
CXX_FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-I.", "-Wall", "-Wextra"]
NVCC_FLAGS = ["-std=c++17", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden", "-fmad=false", "-ftz=true", "-I.", "-Xptxas=-warn-spills,-warn-lmem-usage", "-Xfatbin=-compress-all", "-Wno-deprecated-gpu-targets", "--threads=0"]
STRICT_CXX_FLAGS = ["-Werror"]
STRICT_NVCC_FLAGS = ["-Werror=all-warnings", "-Xptxas=-Werror"]

# What TensorFlow's own wheels are compiled with.
TENSORFLOW_FLAGS = ["-DNDEBUG", "-D_GLIBCXX_USE_CXX11_ABI=1", "-DEIGEN_MAX_ALIGN_BYTES=64"]

LINK_FLAGS = ["-shared", "-s", "-pthread", "-Wl,-z,defs"]

# The CUDA runtime must be linked before TensorFlow. The `tensorflow` distribution exports the same
# function names, and a library that took them from there would not load under `tensorflow-cpu`.
CUDA_LIBRARIES = ["-lcudart_static", "-ldl", "-lrt"]
TENSORFLOW_LIBRARIES = ["-l:libtensorflow_framework.so.2"]

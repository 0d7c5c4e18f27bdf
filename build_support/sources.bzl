"""What is compiled, and how. Both Starlark and Python: BUILD loads it, build_support/compiler.py runs it."""

TENSORFLOW_VERSIONS = ["2.19", "2.20", "2.21", "2.22"]

OP_SOURCES = ["cc/graph/*.cc", "cc/ops/*.cc"]  # patterns; only these include TensorFlow
CPU_SOURCES = ["cc/cpu/instruction_sets.cc", "cc/cpu/row_table.cc", "cc/cpu/run.cc", "cc/cpu/look_up.cc"]
LOOP_SOURCE = "cc/cpu/loops.cc"  # once per instruction set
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

# Each gets machine code if nvcc knows it, which also serves later cards of its major version.
CUDA_ARCHITECTURES = [60, 70, 75, 80, 90, 100, 120]

# The error bounds count on the compiler fusing no multiplication and addition of its own accord.
CXX_FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-I.", "-Wall", "-Wextra"]
NVCC_FLAGS = ["-std=c++17", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden", "-fmad=false", "-ftz=true", "-I.", "-Xptxas=-warn-spills,-warn-lmem-usage", "-Xfatbin=-compress-all", "--threads=0"]
STRICT_CXX_FLAGS = ["-Werror"]
STRICT_NVCC_FLAGS = ["-Werror=all-warnings", "-Xptxas=-Werror"]

# What TensorFlow's own wheels are compiled with.
TENSORFLOW_FLAGS = ["-DNDEBUG", "-D_GLIBCXX_USE_CXX11_ABI=1", "-DEIGEN_MAX_ALIGN_BYTES=64"]

LINK_FLAGS = ["-shared", "-s", "-pthread", "-Wl,-z,defs", "-Wl,--version-script=" + EXPORTS]

# The CUDA runtime goes first: TensorFlow's library exports the same names, but not in tensorflow-cpu.
CUDA_LIBRARIES = ["-lcudart_static", "-ldl", "-lrt"]
TENSORFLOW_LIBRARIES = ["-l:libtensorflow_framework.so.2"]

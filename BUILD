load("@tf_gelu_environment//:facts.bzl", "FACTS")
load("//:tools/rules.bzl", "object", "shared_library", "wheel")
load(
    "//:tools/sources.bzl",
    "CPU_SOURCES",
    "CUDA_SOURCE",
    "CXX_FLAGS",
    "EXPORTS",
    "INSTRUCTION_SETS",
    "LINK_FLAGS",
    "LOOP_SOURCE",
    "NVCC_FLAGS",
    "OP_SOURCES",
    "TENSORFLOW_FLAGS",
    "TENSORFLOW_LIBRARIES",
)

CXX = FACTS["cxx"] + CXX_FLAGS

CUDA = FACTS["cuda"]

LOOPS = INSTRUCTION_SETS[FACTS["machine"]]

CUDA_SOURCES = [CUDA_SOURCE] if CUDA else []

[object(
    name = "loops_" + name,
    src = LOOP_SOURCE,
    hdrs = glob(["cc/cpu/*.h", "cc/math/*.h"]),
    command = CXX + flags + ["-DTF_GELU_LOOP=Loop_" + name],
) for name, flags in LOOPS.items()]

[object(
    name = source + "_object",
    src = source,
    hdrs = glob(["cc/cpu/*.h", "cc/math/*.h"]),
    command = CXX,
) for source in CPU_SOURCES]

[object(
    name = source + "_object",
    src = source,
    hdrs = glob(["cc/cuda/*.h", "cc/math/*.h"]),
    command = CUDA["nvcc"] + NVCC_FLAGS + CUDA["architecture_flags"],
) for source in CUDA_SOURCES]

[object(
    name = source + "_object",
    src = source,
    hdrs = glob(["cc/ops/*.h"]) + ["cc/cpu/loops.h", "cc/cpu/run.h", "cc/cuda/launch.h", "cc/math/call.h"],
    command = CXX + TENSORFLOW_FLAGS + FACTS["tensorflow_flags"] + (["-DTF_GELU_CUDA"] if CUDA else []),
) for source in OP_SOURCES]

shared_library(
    name = "kernels",
    command = FACTS["cxx"] + LINK_FLAGS,
    data = [EXPORTS],
    file_name = FACTS["library"],
    libraries = (CUDA["link_flags"] if CUDA else []) + ["-L" + FACTS["tensorflow"]] + TENSORFLOW_LIBRARIES,
    objects = ["loops_" + name for name in LOOPS] + [source + "_object" for source in CPU_SOURCES + CUDA_SOURCES + OP_SOURCES],
)

wheel(
    name = "wheel",
    srcs = glob(["tf_gelu/*.py"]) + [
        "LICENSE",
        "README.md",
        "pyproject.toml",
        "tf_gelu/py.typed",
        "tools/__init__.py",
        "tools/sources.bzl",
        "tools/toolchain.py",
        "tools/wheel.py",
    ],
    file_name = FACTS["wheel"],
    library = ":kernels",
    python = FACTS["python"],
    requirement = FACTS["requirement"],
)

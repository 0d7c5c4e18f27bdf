load("@tf_gelu_environment//:facts.bzl", "FACTS")
load("//:build_support/rules.bzl", "object", "shared_library", "wheel")
load(
    "//:build_support/sources.bzl",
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
    hdrs = glob(["cc/**/*.h"]),
    command = CXX + TENSORFLOW_FLAGS + FACTS["tensorflow_flags"] + (["-DTF_GELU_CUDA"] if CUDA else []),
) for source in glob(OP_SOURCES)]

shared_library(
    name = "kernels",
    command = FACTS["cxx"] + LINK_FLAGS,
    data = [EXPORTS],
    file_name = FACTS["library"],
    libraries = (CUDA["link_flags"] if CUDA else []) + ["-L" + FACTS["tensorflow"]] + TENSORFLOW_LIBRARIES,
    objects = ["loops_" + name for name in LOOPS] + [source + "_object" for source in CPU_SOURCES + CUDA_SOURCES + glob(OP_SOURCES)],
)

wheel(
    name = "wheel",
    srcs = glob(["tf_gelu/*.py"]) + [
        "LICENSE",
        "README.md",
        "pyproject.toml",
        "tf_gelu/py.typed",
        "build_support/__init__.py",
        "build_support/sources.bzl",
        "build_support/toolchain.py",
        "build_support/wheel.py",
    ],
    file_name = FACTS["wheel"],
    library = ":kernels",
    python = FACTS["python"],
    requirement = FACTS["requirement"],
)

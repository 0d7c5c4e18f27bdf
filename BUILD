load("@tf_gelu_environment//:facts.bzl", "FACTS")
load("//:build_support/rules.bzl", "link", "object", "wheel")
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
    hdrs = glob(["cc/cpu/**/*.h", "cc/math/**/*.h"]),
    command = CXX + flags + ["-DTF_GELU_LOOP=Loop_" + name],
) for name, flags in LOOPS.items()]

[object(
    name = source + "_object",
    src = source,
    hdrs = glob(["cc/cpu/**/*.h", "cc/math/**/*.h"]),
    command = CXX,
) for source in CPU_SOURCES]

[object(
    name = source + "_object",
    src = source,
    hdrs = glob(["cc/cuda/**/*.h", "cc/math/**/*.h"]),
    command = CUDA["nvcc"] + NVCC_FLAGS + CUDA["architecture_flags"],
) for source in CUDA_SOURCES]

[object(
    name = source + "_object",
    src = source,
    hdrs = glob(["cc/**/*.h"]),
    command = CXX + TENSORFLOW_FLAGS + FACTS["tensorflow_flags"] + (["-DTF_GELU_CUDA"] if CUDA else []),
) for source in glob(OP_SOURCES)]

OBJECTS = ["loops_" + name for name in LOOPS] + [source + "_object" for source in CPU_SOURCES + CUDA_SOURCES + glob(OP_SOURCES)]

CUDA_LINK_FLAGS = CUDA["link_flags"] if CUDA else []

# The ops, their kernels and the graph pass as one object file, for the `srcs` of a binary that links
# TensorFlow. They register themselves at start-up, so a linker would drop them from an archive.
link(
    name = "ops",
    file_name = "tf_gelu_ops.pic.o",
    flags = ["-r", "-nostdlib"] + [flag for flag in CUDA_LINK_FLAGS if flag not in ("-ldl", "-lrt")],
    objects = OBJECTS,
    visibility = ["//visibility:public"],
)

# The same as a shared library, for tf.load_op_library or TF_LoadLibrary.
link(
    name = "kernels",
    file_name = FACTS["library"],
    flags = LINK_FLAGS + CUDA_LINK_FLAGS + ["-L" + FACTS["tensorflow"]] + TENSORFLOW_LIBRARIES,
    objects = OBJECTS,
    version_script = EXPORTS,
    visibility = ["//visibility:public"],
)

wheel(
    name = "wheel",
    srcs = glob([
        "build_support/*.py",
        "tf_gelu/**/*.py",
    ]) + [
        "LICENSE",
        "README.md",
        "build_support/sources.bzl",
        "pyproject.toml",
        "tf_gelu/py.typed",
    ],
    library = ":kernels",
    visibility = ["//visibility:public"],
)

load("@tf_gelu_environment//:facts.bzl", "FACTS")
load("//:build_support/rules.bzl", "link", "object")

object(
    name = "main",
    src = "run_model.cc",
    command = FACTS["cxx"] + ["-std=c++17"] + FACTS["tensorflow_flags"],
)

# TensorFlow's pip package holds the C API, and the program needs no Python to run.
link(
    name = "serving",
    file_name = "run_model",
    flags = [
        "-L" + FACTS["tensorflow"],
        "-Wl,-rpath," + FACTS["tensorflow"],
        "-l:libtensorflow_cc.so.2",
        "-l:libtensorflow_framework.so.2",
        "-ldl",
        "-lrt",
        "-pthread",
    ],
    objects = [
        ":main",
        "//:ops",
    ],
)

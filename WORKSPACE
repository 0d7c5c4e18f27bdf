# For Bazel 7 with --config=workspace. Otherwise MODULE.bazel applies.
workspace(name = "tf_gelu")

load("//:build_support/environment.bzl", "environment")

environment(name = "tf_gelu_environment")

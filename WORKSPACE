# For Bazel 7 with --noenable_bzlmod, which needs no network. Otherwise see MODULE.bazel.
workspace(name = "tf_gelu")

load("//:tools/environment.bzl", "environment")

environment(name = "tf_gelu_environment")

"""A repository that holds what the active Python says about TensorFlow and the compilers."""

def _environment(ctx):
    python = ctx.getenv("PYTHON") or ctx.which("python3")
    if not python:
        fail("There is no python3 on PATH. Activate the environment that has TensorFlow.")
    for source in (ctx.attr._script, ctx.attr._sources, ctx.attr._version):
        ctx.watch(source)
    result = ctx.execute([python, ctx.path(ctx.attr._script)])
    if result.return_code:
        fail(result.stderr)

    # Installing another TensorFlow removes this file, which makes Bazel ask again.
    facts = json.decode(result.stdout)
    ctx.watch(facts["metadata"])
    ctx.file("BUILD")
    ctx.file("facts.bzl", "FACTS = %r\n" % facts)

environment = repository_rule(
    implementation = _environment,
    attrs = {
        "_script": attr.label(default = "//:build_support/toolchain.py"),
        "_sources": attr.label(default = "//:build_support/sources.bzl"),
        "_version": attr.label(default = "//:tf_gelu/__init__.py"),
    },
    environ = ["CXX", "NVCC", "PATH", "PYTHONPATH", "TF_GELU_CUDA", "TF_GELU_CUDA_ARCHS"],
    local = True,
)

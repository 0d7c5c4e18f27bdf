"""A repository whose facts.bzl holds the output of bazel_facts.py, run by the active Python."""

def _environment(ctx):
    python = ctx.getenv("PYTHON") or ctx.which("python3")
    if not python:
        fail("There is no python3 on PATH. Activate the environment that has TensorFlow.")
    root = ctx.path(ctx.attr._build_file).dirname
    result = ctx.execute(
        [python, "-B", "-m", "build_support.bazel_facts"],
        working_directory = str(root),
    )
    if result.return_code:
        fail(result.stderr)
    facts = json.decode(result.stdout)
    ctx.file("BUILD")
    ctx.file("facts.bzl", "FACTS = %r\n" % facts)

    # Bazel runs this rule again when one of these changes.
    ctx.watch_tree(root.get_child("build_support"))
    ctx.watch(root.get_child("tf_gelu/__init__.py"))  # holds the version
    for file in facts["files_to_watch"]:
        ctx.watch(file)

environment = repository_rule(
    implementation = _environment,
    attrs = {"_build_file": attr.label(default = "//:BUILD")},
    environ = ["CXX", "NVCC", "PATH", "PYTHONPATH", "TF_GELU_CUDA", "TF_GELU_CUDA_ARCHS"],
    local = True,
)

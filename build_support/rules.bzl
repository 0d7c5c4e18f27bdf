"""Rules to compile, link and pack. Bazel's own C++ rules would need a download."""

load("@tf_gelu_environment//:facts.bzl", "FACTS")

def _run(ctx, mnemonic, command, inputs, output, env = {}):
    ctx.actions.run(
        executable = command[0],
        arguments = command[1:],
        inputs = inputs,
        outputs = [output],
        mnemonic = mnemonic,
        env = env,
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([output]))]

def _root(ctx):
    """The top folder of the target's repository, which may be a dependency of the main one."""
    return ctx.label.workspace_root or "."

def _object(ctx):
    output = ctx.actions.declare_file(ctx.label.name + ".o")
    command = ctx.attr.command + ["-I" + _root(ctx), "-c", ctx.file.src.path, "-o", output.path]

    # Nothing reads this variable. It makes Bazel compile again after a compiler is upgraded.
    env = {"COMPILER_VERSIONS": FACTS["compiler_versions"]}
    return _run(ctx, "Compile", command, [ctx.file.src] + ctx.files.hdrs, output, env)

object = rule(
    implementation = _object,
    attrs = {
        "command": attr.string_list(),
        "hdrs": attr.label_list(allow_files = True),
        "src": attr.label(allow_single_file = True),
    },
)

def _link(ctx):
    output = ctx.actions.declare_file(ctx.attr.file_name)
    command = FACTS["cxx"] + [file.path for file in ctx.files.objects] + ctx.attr.flags
    command += ["-Wl,--version-script=" + file.path for file in ctx.files.version_script]
    inputs = ctx.files.objects + ctx.files.version_script
    return _run(ctx, "Link", command + ["-o", output.path], inputs, output)

link = rule(
    implementation = _link,
    attrs = {
        "file_name": attr.string(),
        "flags": attr.string_list(),
        "objects": attr.label_list(),
        "version_script": attr.label(allow_single_file = True),
    },
)

def _wheel(ctx):
    output = ctx.actions.declare_file(FACTS["wheel"])
    command = [FACTS["python"], "-B", "-m", "build_support.wheel", output.dirname, ctx.file.library.path]
    inputs = [ctx.file.library] + ctx.files.srcs
    return _run(ctx, "Wheel", command, inputs, output, {"PYTHONPATH": _root(ctx)})

wheel = rule(
    implementation = _wheel,
    attrs = {
        "library": attr.label(allow_single_file = True),
        "srcs": attr.label_list(allow_files = True),
    },
)

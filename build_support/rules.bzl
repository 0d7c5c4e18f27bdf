"""Rules to compile, link and pack. Bazel's own C++ rules would need a download."""

def _run(ctx, mnemonic, command, inputs, output):
    ctx.actions.run(
        executable = command[0],
        arguments = command[1:],
        inputs = inputs,
        outputs = [output],
        mnemonic = mnemonic,
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([output]))]

def _object(ctx):
    output = ctx.actions.declare_file(ctx.label.name + ".o")
    command = ctx.attr.command + ["-c", ctx.file.src.path, "-o", output.path]
    return _run(ctx, "Compile", command, [ctx.file.src] + ctx.files.hdrs, output)

object = rule(
    implementation = _object,
    attrs = {
        "command": attr.string_list(),
        "hdrs": attr.label_list(allow_files = True),
        "src": attr.label(allow_single_file = True),
    },
)

def _shared_library(ctx):
    output = ctx.actions.declare_file(ctx.attr.file_name)
    objects = [file.path for file in ctx.files.objects]
    command = ctx.attr.command + objects + ctx.attr.libraries + ["-o", output.path]
    return _run(ctx, "Link", command, ctx.files.objects + ctx.files.data, output)

shared_library = rule(
    implementation = _shared_library,
    attrs = {
        "command": attr.string_list(),
        "data": attr.label_list(allow_files = True),
        "file_name": attr.string(),
        "libraries": attr.string_list(),
        "objects": attr.label_list(),
    },
)

def _wheel(ctx):
    output = ctx.actions.declare_file(ctx.attr.file_name)
    command = [ctx.attr.python, "-B", "-m", "build_support.wheel", output.path, ctx.attr.requirement]
    return _run(ctx, "Wheel", command + [ctx.file.library.path], [ctx.file.library] + ctx.files.srcs, output)

wheel = rule(
    implementation = _wheel,
    attrs = {
        "file_name": attr.string(),
        "library": attr.label(allow_single_file = True),
        "python": attr.string(),
        "requirement": attr.string(),
        "srcs": attr.label_list(allow_files = True),
    },
)

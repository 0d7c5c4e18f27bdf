"""Builds the C++ programs that check the kernels without TensorFlow."""

from pathlib import Path

from build_support.compiler import Compiler, cuda_command
from build_support.toolchain import Cuda


def cuda_on_host(
    compiler: Compiler, cuda: Cuda, source: str = "verify/cuda_on_host.cc"
) -> list[str]:
    """The command that compiles a source with our CUDA device code for the host."""
    return compiler.command(
        source,
        *cuda.include_flags,
        "-Wno-unknown-pragmas",
        "-Wno-maybe-uninitialized",
        "-fno-strict-aliasing",
    )


def build(source: str, target: Path, compiler: Compiler, cuda: Cuda | None, *flags: str) -> Path:
    """Links `source` with the backends of verify/backends.h. `flags` are for `source` alone."""
    commands = [*compiler.cpu_commands(), compiler.command(source, *flags)]
    if cuda:
        commands[-1] = compiler.command(source, *flags, "-DTF_GELU_CUDA_ON_HOST")
        commands.insert(0, cuda_on_host(compiler, cuda))
    return compiler.link(commands, target, "-pthread")


def build_for_card(source: str, target: Path, compiler: Compiler, cuda: Cuda) -> Path:
    """Links `source` with one backend, a real GPU."""
    main = compiler.command(source, "-DTF_GELU_CUDA_ON_CARD", *cuda.include_flags)
    return compiler.link([cuda_command(cuda), main], target, "-pthread", *cuda.link_flags)

"""The CUDA kernels by themselves, beside a copy, PyTorch and JAX. This needs no TensorFlow."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import Work, burst
from verify.gpu_check.kernels import Kernels, build

COLUMNS = 4096


@functools.cache
def _kernels() -> Kernels:
    return Kernels("cuda", build("cuda"))


@functools.lru_cache(maxsize=1)
def _arrays(dtype: str, size: int) -> list[Tensor]:
    shape = (size // COLUMNS, COLUMNS)
    return [torch.randn(shape, dtype=getattr(torch, dtype), device="cuda") for _ in range(5)]


def _operands(op: str, dtype: str, size: int) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs and the outputs."""
    signature, arrays = _kernels().ops[op], _arrays(dtype, size)
    return (
        arrays[: signature.inputs] + [arrays[2][0]] * signature.bias,
        arrays[3:][: signature.outputs] + [arrays[4][0]] * signature.bias_gradient,
    )


def _waited_for(work: Work) -> Work:
    return burst(work, lambda _: torch.cuda.synchronize())


def ours(op: str, form: str, dtype: str, size: int) -> Work:
    return _waited_for(_kernels().bind(op, form, *_operands(op, dtype, size)))


def copy(op: str, form: str, dtype: str, size: int) -> Work:
    """A copy that reads and writes as many bytes as the op does."""
    signature = _kernels().ops[op]
    count = size * (signature.inputs + signature.outputs) // 2
    source = _arrays(dtype, size)[0].flatten().repeat(3)[:count]
    return _waited_for(functools.partial(torch.empty_like(source).copy_, source))


def pytorch(op: str, form: str, dtype: str, size: int) -> Work | None:
    function = {"Gelu": torch.ops.aten.gelu, "GeluGrad": torch.ops.aten.gelu_backward}.get(op)
    if not function or form == "quick":
        return None
    return _waited_for(
        functools.partial(function, *_operands(op, dtype, size)[0], approximate=form)
    )


def jax(op: str, form: str, dtype: str, size: int) -> Work:
    import jax

    jax.config.update("jax_enable_x64", True)

    def gelu(x: Any) -> Any:
        return x * jax.nn.sigmoid(1.702 * x) if form == "quick" else jax.nn.gelu(x, form == "tanh")

    def gradient(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda upstream, *xs: jax.vjp(function, *xs)[1](upstream)

    functions: dict[str, Callable[..., Any]] = {
        "Gelu": gelu,
        "Geglu": lambda gate, value: gelu(gate) * value,
        "BiasGelu": lambda x, bias: gelu(x + bias),
    }
    function = functions[op] if op in functions else gradient(functions[op.removesuffix("Grad")])
    inputs = map(jax.dlpack.from_dlpack, _operands(op, dtype, size)[0])
    return burst(functools.partial(jax.jit(function), *inputs), jax.block_until_ready)

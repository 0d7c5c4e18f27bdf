"""Times the kernels beside a copy, PyTorch and JAX."""

import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from verify.gpu_check.kernels import TYPES, Kernels
from verify.reference import FORMS


def jax_work(form: str, x: Tensor, g: Tensor) -> list[Callable[[], Any]]:
    """Forward and backward; nothing if JAX is absent or cannot use this device."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    try:
        import jax

        arrays = [jax.dlpack.from_dlpack(t) for t in (x, g)]
    except (ImportError, RuntimeError) as error:
        print(f"without JAX: {error}")
        return []
    gelu = functools.partial(jax.nn.gelu, approximate=form == "tanh")
    forward, backward = jax.jit(gelu), jax.jit(lambda x, g: jax.vjp(gelu, x)[1](g)[0])
    return [functools.partial(forward, arrays[0]), functools.partial(backward, *arrays)]


def best_times(contenders: dict[str, Callable[[], Any]], device: str) -> dict[str, float]:
    """Best seconds per call, from bursts of calls taken in turns."""
    best = dict.fromkeys(contenders, math.inf)
    for _, (name, work) in itertools.product(range(5), contenders.items()):
        start = time.perf_counter()
        for _ in range(20):
            result = work()
        if name == "JAX":
            result.block_until_ready()
        elif device == "cuda":
            torch.cuda.synchronize()
        best[name] = min(best[name], (time.perf_counter() - start) / 20)
    return best


def benchmark(kernels: Kernels, count: int) -> None:
    print(f"GB/s read and written, on {count} elements; PyTorch {torch.__version__}")
    for dtype, form in itertools.product(TYPES[:3], FORMS[:2]):
        x, g, v, y, z = (
            torch.randn(count // 4096, 4096, dtype=dtype, device=kernels.device) for _ in range(5)
        )
        pytorch = [functools.partial(torch.nn.functional.gelu, x, approximate=form)]
        pytorch.append(functools.partial(torch.ops.aten.gelu_backward, g, x, approximate=form))
        peers: dict[str, Sequence[Any]] = {"PyTorch": pytorch, "JAX": jax_work(form, x, g)}
        for k, (op, signature) in enumerate(kernels.ops.items()):
            reads, writes = signature.inputs, signature.outputs
            inputs = [x, g, v][:reads] + [v[0]] * signature.bias
            outputs = [y, z][:writes] + [z[0]] * signature.bias_gradient
            work: dict[str, Callable[[], Any]] = {
                "ours": kernels.bind(op, form, inputs, outputs),
                "copy": functools.partial(y.copy_, x),
            }
            seconds = best_times(
                work | {name: both[k] for name, both in peers.items() if k < len(both)},
                kernels.device,
            )
            rates = {
                n: (2 if n == "copy" else reads + writes) * x.nbytes / s / 1e9
                for n, s in seconds.items()
            }
            share = f"({rates['ours'] / rates['copy']:.0%} of copy)"
            print(
                f"{dtype!s:15} {form:5} {op:13}", *(f"{n} {r:.0f}" for n, r in rates.items()), share
            )

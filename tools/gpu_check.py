"""Checks and times the CUDA kernels on a card. Needs nvcc and PyTorch, and no TensorFlow.

`python -m tools.gpu_check` compares every op with float64, runs compute-sanitizer, and prints GB/s.
With --rehearse it does the same on small CPU tensors, with the device code compiled for the host.
"""

import argparse
import ctypes
import functools
import itertools
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tools import compiler, toolchain

# In the order of cc/math/call.h. For each op: its arrays in and out.
OPS = {"Gelu": (1, 1), "GeluGrad": (2, 1), "GeluGradGrad": (3, 2), "Geglu": (2, 1)}
OPS |= {"GegluGrad": (3, 2), "BiasGelu": (1, 1), "BiasGeluGrad": (2, 1)}
FORMS = ["none", "tanh", "quick"]
TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


class Call(ctypes.Structure):
    _fields_ = [
        *[(name, ctypes.c_int) for name in ("op", "form", "type")],
        *[(name, ctypes.c_int64) for name in ("count", "columns")],
        ("inputs", ctypes.c_void_p * 3),
        ("outputs", ctypes.c_void_p * 2),
        ("sums", ctypes.c_void_p),
    ]


def build(device: str) -> Path:
    if device == "cuda":
        os.environ["TF_GELU_CUDA_ARCHS"] = "{}{}".format(*torch.cuda.get_device_capability())
    cuda, cxx = toolchain.require_cuda(), compiler.Compiler()
    kernels = compiler.cuda_command(cuda) if device == "cuda" else cxx.cuda_on_host(cuda)
    commands = [kernels, cxx.command("tools/gpu_api.cc")]
    target = toolchain.ROOT / f"build/gpu_check_{device}.so"
    return cxx.link(
        commands, target, "-shared", "-pthread", "-Wl,--exclude-libs=ALL", *cuda.link_flags
    )


class Kernels:
    def __init__(self, device: str, path: Path) -> None:
        self.device, self.path, self.library = device, path, ctypes.CDLL(str(path))
        self.library.launch.restype = self.library.why_unusable.restype = ctypes.c_char_p
        self.library.sum_count.restype = ctypes.c_int64
        if why := self.library.why_unusable():
            sys.exit(why.decode())

    def bind(
        self, op: str, form: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Callable[[], Any]:
        x = inputs[0]
        call = Call(
            list(OPS).index(op), FORMS.index(form), TYPES.index(x.dtype), x.numel(), x.shape[-1]
        )
        call.inputs[: len(inputs)] = [t.data_ptr() for t in inputs]
        call.outputs[: len(outputs)] = [t.data_ptr() for t in outputs]
        sums = x.new_empty(self.library.sum_count(ctypes.byref(call)), dtype=torch.float64)
        call.sums = sums.data_ptr()
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if x.is_cuda else None)

        def launch() -> object:
            if error := self.library.launch(ctypes.byref(call), stream):
                raise RuntimeError(error.decode())
            return inputs, outputs, sums  # which thereby stay alive

        return launch

    def run(self, op: str, form: str, *inputs: Tensor, in_place: bool = False) -> list[Tensor]:
        outputs = [x if in_place else torch.full_like(x, math.nan) for x in inputs[: OPS[op][1]]]
        outputs += [torch.full_like(inputs[-1], math.nan)] * (op == "BiasGeluGrad")
        self.bind(op, form, inputs, outputs)()
        return outputs


def terms(form: str, x: Tensor, order: int) -> tuple[Tensor, Tensor]:
    """The two terms of a derivative of x F(x), by the textbook, in float64."""
    x = x.double()
    c = x.clamp(-500, 500)
    if form == "none":
        density = torch.exp(-c * c / 2) / math.sqrt(2 * math.pi)
        cdf = [torch.erfc(-c * math.sqrt(0.5)) / 2, density, -c * density]
    else:
        k1 = 1.702 if form == "quick" else math.sqrt(8 / math.pi)
        k3 = 0.044715 * k1 * (form == "tanh")
        z, dz = k1 * c + k3 * c**3, k1 + 3 * k3 * c * c
        bell = z.sigmoid() * (-z).sigmoid()
        cdf = [z.sigmoid(), bell * dz, bell * (6 * k3 * c - (z / 2).tanh() * dz * dz)]
    return (c if order else x.clamp(min=-500)) * cdf[order], order * cdf[order - 1]


def worst_ulps(got: Tensor, first: Tensor, second: Tensor) -> float:
    info, true, got = torch.finfo(got.dtype), first + second, got.double()
    error = torch.where(
        got == 0, (true.abs() - min(info.tiny, 2.0**-126)).clamp(min=0), (got - true).abs()
    )
    scale = torch.maximum(first.abs(), second.abs()).clamp(min=max(info.tiny, 1e-280))
    ulps = error / (scale / (2 * scale.frexp().mantissa)) / info.eps
    same = (got == true) | (got.isnan() & true.isnan())
    return float(torch.where(same, 0, ulps.nan_to_num(math.inf)).max())


def check_accuracy(kernels: Kernels, count: int) -> bool:
    passed = True
    for dtype, form in itertools.product(TYPES, FORMS):
        if dtype.itemsize == 2:
            x = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
        elif dtype == torch.float32:
            bits = torch.randint(-(1 << 31), 1 << 31, (count,)).int().view(dtype)
            x = torch.cat([bits, torch.randn(count) * 4, torch.linspace(-70, 70, count)])
        else:  # further out, a float64 reference errs more than the kernel
            x = torch.linspace(-2, 8, count, dtype=dtype)
        x = torch.cat([x, x.new_tensor([-math.inf, math.inf, math.nan, -1e4])]).to(kernels.device)
        one = torch.ones_like(x)
        results = [kernels.run(op, form, *[one] * k, x)[-1] for k, op in enumerate(list(OPS)[:3])]
        errors = [worst_ulps(got, *terms(form, x, k)) for k, got in enumerate(results)]
        limits = {2: [1, 1, 1], 4: [4, 4, 8], 8: [16, 16, 256]}[dtype.itemsize]
        good = all(error <= limit for error, limit in zip(errors, limits, strict=True))
        print(
            f"{dtype!s:15} {form:6} worst ULP:",
            *(f"{e:7.3f}" for e in errors),
            "" if good else "FAILED",
        )
        passed &= good
    return passed


def expected(op: str, form: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    def f(x: Tensor, order: int = 0) -> Tensor:
        return torch.add(*terms(form, x, order))

    call: list[Any] = [op, *(x.double() for x in inputs)]
    match call:
        case "Gelu", x:
            return [f(x)]
        case "GeluGrad", g, x:
            return [g * f(x, 1)]
        case "GeluGradGrad", h, g, x:
            return [h * f(x, 1), h * g * f(x, 2)]
        case "Geglu", x, v:
            return [f(x) * v]
        case "GegluGrad", g, x, v:
            return [g * v * f(x, 1), g * f(x)]
        case "BiasGelu", x, b:
            return [f(x + b)]
        case _, g, x, b:
            return [g * f(x + b, 1), (g * f(x + b, 1)).sum(0)]
    raise ValueError(op)


def check_layouts(kernels: Kernels, shapes: list[tuple[int, int]]) -> bool:
    """Every op on aligned and misaligned arrays, out of place and in place."""
    failures = 0
    cases = itertools.product(OPS, TYPES, shapes, [0, 1], [False, True])
    for (op, dtype, (rows, columns), offset, in_place), form in zip(cases, itertools.cycle(FORMS)):
        sizes = [(rows, columns)] * OPS[op][0] + [(columns,)] * op.startswith("Bias")
        inputs = [
            torch.randn(offset + math.prod(s)).to(kernels.device, dtype)[offset:].view(s)
            for s in sizes
        ]
        wanted = expected(op, form, [x.cpu() for x in inputs])
        tolerance = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 64)
        for got, want in zip(
            kernels.run(op, form, *inputs, in_place=in_place), wanted, strict=True
        ):
            size = math.sqrt(rows) if want.dim() == 1 else 1
            if not torch.allclose(got.cpu().double(), want, tolerance, tolerance * size):
                print(f"FAILED: {op} {form} {dtype} {rows}x{columns}, {offset=}, {in_place=}")
                failures += 1
    print(f"layouts: {failures} failures")
    return failures == 0


def check_count(kernels: Kernels, count: int) -> bool:
    x = torch.ones(count, dtype=torch.float16, device=kernels.device)
    kernels.run("Gelu", "none", x, in_place=True)
    right = all(bool((part == part.new_tensor(0.8413447461)).all()) for part in x.split(1 << 28))
    print(f"{count} elements: {'right' if right else 'FAILED'}")
    return right


def sanitize(kernels: Kernels) -> bool:
    command = [sys.executable, "-m", "tools.gpu_check", "--layouts-of", str(kernels.path)]
    if kernels.device == "cpu":
        return subprocess.run([*command, "--rehearse"]).returncode == 0
    folder = Path(toolchain.require_cuda().nvcc[0]).resolve().parent
    tool = shutil.which(
        "compute-sanitizer", path=f"{os.environ['PATH']}:{folder}:/usr/local/cuda/bin"
    )
    if not tool:
        print("FAILED: compute-sanitizer is not on PATH")
        return False
    # Without PyTorch's pool, each tensor is an allocation whose ends the tool can watch.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [
        "timeout",
        "120",
        tool,
        "--error-exitcode=1",
        "--kernel-name",
        "kns=tf_gelu",
        *command,
    ]
    status = subprocess.run(command, env=environment).returncode
    print("compute-sanitizer:", {0: "clean", 124: "FAILED, out of time"}.get(status, "FAILED"))
    return status == 0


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


def race(contenders: dict[str, Callable[[], Any]], device: str) -> dict[str, float]:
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
        for k, (op, (reads, writes)) in enumerate(OPS.items()):
            inputs = [x, g, v][:reads] + [v[0]] * op.startswith("Bias")
            outputs = [y, z][:writes] + [z[0]] * (op == "BiasGeluGrad")
            work: dict[str, Callable[[], Any]] = {
                "ours": kernels.bind(op, form, inputs, outputs),
                "copy": functools.partial(y.copy_, x),
            }
            seconds = race(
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run without a GPU")
    parser.add_argument(
        "--layouts-of", type=Path, help="what compute-sanitizer runs, on a built library"
    )
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Use --rehearse to run without one.")
    torch.manual_seed(0)
    real = not options.rehearse
    device = "cuda" if real else "cpu"
    kernels = Kernels(device, options.layouts_of or build(device))
    shapes = [(0, 8), (1, 1), (3, 7), (40, 24)]
    if options.layouts_of:
        return int(not check_layouts(kernels, shapes))

    print(torch.cuda.get_device_name() if real else "Rehearsal on the CPU: the rates mean nothing.")
    passed = check_accuracy(kernels, 1 << 23 if real else 1 << 14)
    passed &= check_layouts(kernels, [*shapes, (1, 1003), (4099, 520) if real else (67, 40)])
    passed &= check_count(kernels, 2**31 + 1 if real else 1001)
    passed &= sanitize(kernels)
    benchmark(kernels, 1 << 28 if real else 1 << 12)
    print("passed" if passed else "FAILED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())

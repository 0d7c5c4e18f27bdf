"""Compares the kernels with float64, and runs them under compute-sanitizer."""

import itertools
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from build_support import toolchain
from verify.gpu_check.kernels import FORMS, OPS, TYPES, Kernels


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
    command = [sys.executable, "-m", "verify.gpu_check", "--layouts-of", str(kernels.path)]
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

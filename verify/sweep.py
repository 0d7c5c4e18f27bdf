"""`python -m verify.sweep` tries all 2^32 float32 inputs, and stores the worst errors."""

import csv
import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import results
from build_support import compiler, toolchain
from verify import programs

FLOAT64_SAMPLES = 8_000_000


def sweep(
    command: Sequence[str | Path], stride: int, samples: int, inputs: Sequence[float] = ()
) -> list[dict[str, Any]]:
    """Runs a build of verify/sweep.cc."""
    output = subprocess.check_output([*command, *map(repr, [stride, samples, *inputs])], text=True)
    return [
        row | {"order": int(row["order"]), "ulps": float(row["ulps"]), "input": float(row["input"])}
        for row in csv.DictReader(output.splitlines())
    ]


if __name__ == "__main__":
    target = toolchain.ROOT / f"build/sweep-{platform.machine()}"
    program = programs.build("verify/sweep.cc", target, compiler.Compiler(), cuda=None)
    rows = sweep([program], 1, FLOAT64_SAMPLES)
    for row in rows:
        print(
            "{backend:7} {type:9} {form:6} order {order}: {ulps:.4f} ULP at {input!r}".format(**row)
        )
    results.store("accuracy", rows)

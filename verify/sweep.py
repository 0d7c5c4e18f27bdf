"""`python -m verify.sweep` tries all 2^32 float32 inputs, and records the worst errors."""

import csv
import json
import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from build_support import compiler
from build_support.config import ROOT
from verify import programs
from verify.machine import describe_machine

RECORD = Path(__file__).parent / "worst_errors.jsonl"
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


def load_record() -> list[dict[str, Any]]:
    return [json.loads(line) for line in RECORD.read_text().splitlines()]


def merged(record: list[dict[str, Any]], rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """New rows replace those of their instruction sets. The rest, from other machines, stay."""
    swept = {row["backend"] for row in rows}
    return rows + [row for row in record if row["backend"] not in swept]


if __name__ == "__main__":
    target = ROOT / f"build/sweep-{platform.machine()}"
    program = programs.build("verify/sweep.cc", target, compiler.Compiler(), cuda=None)
    known_inputs = sorted({row["input"] for row in load_record()})
    rows = sweep([program], 1, FLOAT64_SAMPLES, known_inputs)
    for row in rows:
        row["machine"] = describe_machine()
        print(
            "{backend:7} {type:9} {form:6} order {order}: {ulps:.4f} ULP at {input!r}".format(**row)
        )
    RECORD.write_text("".join(json.dumps(row) + "\n" for row in merged(load_record(), rows)))

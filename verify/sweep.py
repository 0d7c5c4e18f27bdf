"""`python -m verify.sweep` tries all 2^32 float32 inputs, and records the worst errors."""

import argparse
import csv
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from build_support import compiler, toolchain
from build_support.config import ROOT
from verify import programs
from verify.machine import describe_gpu, describe_machine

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


def within_contract(row: dict[str, Any]) -> bool:
    """The bounds are those of docs/accuracy.md."""
    sixteen_bits = [1 if row["backend"].startswith("sm_") else 0.5, 1, 1]
    return bool(row["ulps"] <= (sixteen_bits if "16" in row["type"] else [4, 4, 8])[row["order"]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="sweep the CUDA kernels, on a card")
    source, target, cxx = "verify/sweep.cc", ROOT / "build/sweep", compiler.Compiler()
    if parser.parse_args().gpu:
        machine = describe_gpu()
        program = programs.build_for_card(source, target, cxx, toolchain.require_cuda())
    else:
        machine, program = describe_machine(), programs.build(source, target, cxx, cuda=None)
    known_inputs = sorted({row["input"] for row in load_record()})
    rows = sweep([program], 1, FLOAT64_SAMPLES, known_inputs)
    for row in rows:
        row["machine"] = machine
        line = "{backend:7} {type:9} {form:6} order {order}: {ulps:.4f} ULP at {input!r}"
        print(line.format(**row), "" if within_contract(row) else "FAILED")
    RECORD.write_text("".join(json.dumps(row) + "\n" for row in merged(load_record(), rows)))
    return int(not all(map(within_contract, rows)))


if __name__ == "__main__":
    sys.exit(main())

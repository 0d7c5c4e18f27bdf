"""The one data file behind every figure in the docs."""

import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

PATH = Path(__file__).parents[1] / "docs/results.json"
Row = dict[str, Any]


def machine() -> str:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = cpu.get("model name", platform.machine())
    details = [f"family {cpu['cpu family']}"] if "cpu family" in cpu else []
    details += ["AVX-512"] * ("avx512f" in cpu.get("flags", "")) + [f"{os.cpu_count()} cores"]
    return f"{name} ({', '.join(details)})"


def load() -> dict[str, Any]:
    return dict(json.loads(PATH.read_text())) if PATH.exists() else {}


def store(suite: str, rows: list[Row]) -> None:
    wanted = ("tensorflow", "tensorflow_cpu", "keras", "torch", "onnxruntime")
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in wanted}
    suites = load() | {
        suite: {"machine": machine(), "versions": dict(sorted(versions.items())), "rows": rows}
    }
    # A line per row keeps diffs readable.
    text = json.dumps(dict(sorted(suites.items())))
    PATH.write_text(
        text.replace("[{", "[\n{").replace("}, {", "},\n{").replace("]}, ", "]},\n") + "\n"
    )

"""Names the processor or the GPU that a figure was measured on."""

import os
import platform
import re
import subprocess
from pathlib import Path


def _cpu_info() -> dict[str, str]:
    return dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))


def has_avx512() -> bool:
    return "avx512f" in _cpu_info().get("flags", "")


def describe_machine() -> str:
    cpu = _cpu_info()
    details = [f"family {cpu['cpu family']}"] if "cpu family" in cpu else []
    details += ["AVX-512"] * has_avx512() + [f"{os.cpu_count()} cores"]
    return f"{cpu.get('model name', platform.machine())} ({', '.join(details)})"


def describe_gpu() -> str:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    name, driver = subprocess.check_output(query, text=True).strip().split(", ")
    return f"{name} (driver {driver})"

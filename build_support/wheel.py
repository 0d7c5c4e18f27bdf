"""Packs the Python files and finished libraries into a wheel, for Bazel and for releases.

Uses the standard library alone (Python 3.11), since Bazel's build may not download anything.
Usage: python -m build_support.wheel WHEEL REQUIREMENT LIBRARY...
"""

import base64
import hashlib
import sys
import zipfile
from pathlib import Path

import tomllib

from build_support import toolchain
from build_support.toolchain import ROOT


def metadata(requirement: str) -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    fields = [
        "Metadata-Version: 2.4",
        f"Name: {project['name']}",
        f"Version: {toolchain.version()}",
        f"Summary: {project['description']}",
        f"License-Expression: {project['license']}",
        "License-File: LICENSE",
        f"Requires-Python: {project['requires-python']}",
        "Requires-Dist: numpy",
        f"Requires-Dist: {requirement}",
        "Description-Content-Type: text/markdown",
    ]
    return "\n".join([*fields, "", (ROOT / project["readme"]).read_text()])


def pack(wheel: Path, requirement: str, libraries: list[Path]) -> None:
    package = [*(ROOT / "tf_gelu").glob("*.py"), ROOT / "tf_gelu/py.typed", *libraries]
    files = {f"tf_gelu/{path.name}": path.read_bytes() for path in sorted(package)}
    info = f"tf_gelu-{toolchain.version()}.dist-info"
    files[f"{info}/licenses/LICENSE"] = (ROOT / "LICENSE").read_bytes()
    files[f"{info}/METADATA"] = metadata(requirement).encode()
    about = "Wheel-Version: 1.0\nGenerator: tf_gelu\nRoot-Is-Purelib: false\n"
    files[f"{info}/WHEEL"] = f"{about}Tag: {toolchain.wheel_tag()}\n".encode()
    record = ""
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        record += f"{name},sha256={digest},{len(data)}\n"
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # with a fixed date, so that builds repeat
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    pack(Path(sys.argv[1]), sys.argv[2], [Path(library) for library in sys.argv[3:]])

"""Packs the Python files and finished libraries into a wheel, for Bazel and for releases.

It does not use setuptools, because Bazel's build may not download anything.
Usage: python -m build_support.wheel FOLDER LIBRARY...
"""

import base64
import hashlib
import platform
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from build_support.config import CONFIG, ROOT, package_version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# The library does not use Python's ABI, so one wheel serves every Python 3.
TAG = f"py3-none-linux_{platform.machine()}"
FILE_NAME = f"tf_gelu-{package_version()}-{TAG}.whl"


def metadata(requirements: Sequence[str]) -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    fields = [
        "Metadata-Version: 2.4",
        f"Name: {project['name']}",
        f"Version: {package_version()}",
        f"Summary: {project['description']}",
        f"License-Expression: {project['license']}",
        "License-File: LICENSE",
        f"Requires-Python: {project['requires-python']}",
        *(f"Classifier: {classifier}" for classifier in project["classifiers"]),
        *(f"Requires-Dist: {name}" for name in [*CONFIG.DEPENDENCIES, *requirements]),
        "Description-Content-Type: text/markdown",
    ]
    return "\n".join([*fields, "", (ROOT / project["readme"]).read_text("utf-8")])


def pack(folder: Path, libraries: list[Path], requirements: Sequence[str] = ()) -> None:
    package = [*sorted(ROOT.glob("tf_gelu/**/*.py")), ROOT / "tf_gelu/py.typed"]
    files = {str(path.relative_to(ROOT)): path.read_bytes() for path in package}
    files |= {f"tf_gelu/{path.name}": path.read_bytes() for path in sorted(libraries)}
    info = f"tf_gelu-{package_version()}.dist-info"
    files[f"{info}/licenses/LICENSE"] = (ROOT / "LICENSE").read_bytes()
    files[f"{info}/METADATA"] = metadata(requirements).encode()
    about = "Wheel-Version: 1.0\nGenerator: tf_gelu\nRoot-Is-Purelib: false\n"
    files[f"{info}/WHEEL"] = f"{about}Tag: {TAG}\n".encode()
    record = ""
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        record += f"{name},sha256={digest},{len(data)}\n"
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    with zipfile.ZipFile(folder / FILE_NAME, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # has a fixed date, which makes the wheel reproducible
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    pack(Path(sys.argv[1]), [Path(library) for library in sys.argv[2:]])

"""The settings and errors that every part of the build shares."""

import os
import re
import runpy
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIG = types.SimpleNamespace(**runpy.run_path(str(ROOT / "build_support/sources.bzl")))


class BuildError(SystemExit):
    """Ends the build with a message and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"tf_gelu: {message}")


class CannotBuild(BuildError):
    """The settings are valid, but this machine cannot build the kernels, or the CUDA ones.

    An install goes on without them, unless a switch insists on them.
    """


def switch(name: str) -> bool | None:
    """Reads an environment variable that is 1, 0 or unset."""
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise BuildError(f"{name} is '{value}', but must be 0, 1 or unset.")
    return value == "1" if value else None


def package_version() -> str:
    source = (ROOT / "tf_gelu/__init__.py").read_text(encoding="utf-8")
    return str(re.findall(r'^__version__ = "(.*)"', source, re.MULTILINE)[0])

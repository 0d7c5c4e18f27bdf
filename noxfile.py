"""Builds and tests in fresh environments. `nox -l` lists the sessions."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from build_support import toolchain
from build_support.toolchain import CONFIG, ROOT

VERSIONS = CONFIG.TENSORFLOW_VERSIONS
RELEASE = ROOT / "dist" / toolchain.wheel_name()
TEST_TOOLS = nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), "test")

nox.options.default_venv_backend = "uv|venv"
nox.options.sessions = ["tests"]


def install_tensorflow(session: nox.Session, version: str, *more: str) -> None:
    session.install("pip", f"tensorflow-cpu=={version}.*", *more)


def pip(session: nox.Session, *arguments: str | Path) -> None:
    session.run("python", "-m", "pip", *map(str, arguments))


def leave_checkout(session: nox.Session) -> None:
    """Moves to a folder that has the tests, but no tf_gelu other than the installed one."""
    folder = Path(session.create_tmp()).resolve()
    for name in ("tests", "build_support", "tools", "verify", "benchmarks", "examples", "docs"):
        shutil.copytree(ROOT / name, folder / name, dirs_exist_ok=True)
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    session.chdir(folder)


def train_outside_checkout(session: nox.Session) -> None:
    leave_checkout(session)
    session.run("python", "-m", "tf_gelu")
    session.run("python", "tests/train_one_step.py")
    session.chdir(ROOT)


@nox.session
@nox.parametrize("tensorflow", VERSIONS)
def tests(session: nox.Session, tensorflow: str) -> None:
    """`pip install .` beside one TensorFlow, which it must leave alone; then the tests."""
    install_tensorflow(session, tensorflow, *TEST_TOOLS)
    session.install("--no-deps", f"tf_keras=={tensorflow}.*")
    before = str(session.run("python", "-m", "pip", "freeze", silent=True)).splitlines()
    pip(session, "install", ".")
    after = str(session.run("python", "-m", "pip", "freeze", silent=True)).splitlines()
    if [line for line in after if not line.startswith("tf_gelu")] != before:
        session.error(f"installing changed other packages: {set(before) ^ set(after)}")
    leave_checkout(session)
    session.run("pytest", "-q", "-n2", "-m", "not slow and not native", *session.posargs)


@nox.session
def release(session: nox.Session) -> None:
    """Builds one wheel for every supported TensorFlow, and runs it under each."""
    libraries = []
    for version in VERSIONS:
        install_tensorflow(session, version)
        folder = Path(session.create_tmp(), version)
        pip(session, "wheel", "--no-deps", "--wheel-dir", folder, ".")
        with zipfile.ZipFile(folder / RELEASE.name) as wheel:
            libraries.append(wheel.extract(f"tf_gelu/kernels-tf{version}.so", folder))
    RELEASE.parent.mkdir(exist_ok=True)
    requirement = toolchain.ANY_TENSORFLOW
    session.run("python", "-m", "build_support.wheel", str(RELEASE), requirement, *libraries)

    session.run("python", "-m", "pip", "uninstall", "--yes", "tensorflow-cpu")
    session.install(f"tensorflow=={VERSIONS[0]}.*", str(RELEASE))
    for version in VERSIONS:
        session.install(f"tensorflow=={version}.*")  # an upgrade, with tf_gelu left as it is
        train_outside_checkout(session)


@nox.session
def bazel(session: nox.Session) -> None:
    """Builds the wheel with the `bazel` on PATH, and trains with it. Arguments go to Bazel."""
    install_tensorflow(session, VERSIONS[-1])
    session.run("bazel", "--batch", "build", *session.posargs, "//:wheel", external=True)
    session.install("--no-deps", str(ROOT / "bazel-bin" / RELEASE.name))
    train_outside_checkout(session)


@nox.session
@nox.parametrize("route", ["bare", "git", "sdist", "uv"])
def install(session: nox.Session, route: str) -> None:
    """The other ways to install. `bare` and `uv` start with no TensorFlow."""
    session.env["TF_GELU_CUDA"] = os.environ.get("TF_GELU_CUDA", "0")
    session.install("pip", "uv", "build")
    if route in ("git", "sdist"):
        install_tensorflow(session, VERSIONS[-2])
    source = f"git+{ROOT.as_uri()}" if route == "git" else "."
    if route == "sdist":
        folder = session.create_tmp()
        session.run("python", "-m", "build", "--sdist", "--outdir", folder)
        source = f"{folder}/tf_gelu-{toolchain.version()}.tar.gz"
    if route == "uv":
        session.run("python", "-m", "uv", "pip", "install", source)
    else:
        pip(session, "install", "--no-cache-dir" if route == "git" else "--quiet", source)
    train_outside_checkout(session)

"""Builds and tests in fresh environments. `nox -l` lists the sessions."""

import os
import re
import shutil
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from build_support import wheel
from build_support.config import CONFIG, ROOT
from build_support.release import CUDA, conda_environment

PROJECT = nox.project.load_toml("pyproject.toml")
PYTHONS = nox.project.python_versions(PROJECT)
VERSIONS = CONFIG.TENSORFLOW_VERSIONS
ARTEFACTS = {"manylinux": "*manylinux*.whl", "pure": "*-any.whl", "sdist": "*.tar.gz"}

nox.options.default_venv_backend = "uv|venv"
nox.options.sessions = ["tests"]


def install_tensorflow(session: nox.Session, version: str, *more: str) -> None:
    session.install("pip", f"tensorflow-cpu=={version}.*", *CONFIG.DEPENDENCIES, *more)


def installed_packages(session: nox.Session) -> set[str]:
    lines = str(session.run("python", "-m", "pip", "freeze", silent=True)).splitlines()
    return {line for line in lines if not line.startswith("tf_gelu")}


def install_beside_tensorflow(session: nox.Session, source: str) -> None:
    """Installs tf_gelu with pip, and fails if that changes any other package."""
    before = installed_packages(session)
    session.run("python", "-m", "pip", "install", "--quiet", "--no-cache-dir", source)
    if changed := before ^ installed_packages(session):
        session.error(f"installing changed other packages: {changed}")


def train_outside_checkout(session: nox.Session, runs_on: str = "kernels") -> None:
    with session.chdir(session.create_tmp()):
        session.run("python", str(ROOT / "tests/train_one_step.py"), runs_on)
        if runs_on == "kernels":
            session.run("python", "-m", "tf_gelu")


@nox.session
@nox.parametrize("tensorflow", VERSIONS)
def tests(session: nox.Session, tensorflow: str) -> None:
    """`pip install .` beside one TensorFlow, which it must leave alone; then the tests."""
    install_tensorflow(session, tensorflow, *nox.project.dependency_groups(PROJECT, "test"))
    pinned = nox.project.dependency_groups(PROJECT, "test-no-deps")
    session.install("--no-deps", f"tf_keras=={tensorflow}.*", *pinned)
    install_beside_tensorflow(session, ".")

    # The tests run in a folder that has no tf_gelu, so that they import the installed one.
    folder = Path(session.create_tmp()).resolve()
    for name in (
        "cc",
        "tests",
        "build_support",
        "tools",
        "verify",
        "benchmarks",
        "examples",
        "docs",
    ):
        shutil.copytree(ROOT / name, folder / name, dirs_exist_ok=True)
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    session.chdir(folder)
    options = ["-q", "-n2", "-m", "not slow and not native", "--ignore=tests/test_build.py"]
    session.run("pytest", *options, *session.posargs)


@nox.session
@nox.parametrize("torch", [False, True])
def extras(session: nox.Session, torch: bool) -> None:
    """The tests that need PyTorch or keras-hub, which pins Keras. Run `make build` first."""
    groups = nox.project.dependency_groups(PROJECT, "tensorflow", "test", "models")
    session.install(*groups, *CONFIG.DEPENDENCIES, *(["torch==2.13.0"] if torch else []))
    session.run("pytest", "-q", "-m", "extras")


@nox.session
@nox.parametrize("route", ["bare", "git", "sdist", "uv", "uv sync", "oldest"])
def install(session: nox.Session, route: str) -> None:
    """The other ways to install from source. `bare` and `uv` start with no TensorFlow.

    `uv sync` follows the recipe in docs/install.md. `oldest` is the oldest TensorFlow that works.
    """
    session.env["TF_GELU_CUDA"] = os.environ.get("TF_GELU_CUDA", "0")
    session.install("pip", "uv", "build")
    if route == "bare":
        session.run("python", "-m", "pip", "install", "--quiet", "--no-compile", ".")
    elif route == "uv":
        session.run("python", "-m", "uv", "pip", "install", "--quiet", ".")
    elif route == "uv sync":
        (recipe,) = re.findall(
            r"```toml\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.DOTALL
        )
        folder = Path(session.create_tmp()).resolve()
        (folder / "pyproject.toml").write_text(recipe.replace("../tf_gelu", str(ROOT)))
        sync = ["sync", "--quiet", "--active", "--inexact", "--refresh-package=tf_gelu"]
        session.run("python", "-m", "uv", *sync, "--project", str(folder))
        if any(line.startswith("tensorflow==") for line in installed_packages(session)):
            session.error("`tensorflow` was written over the pinned TensorFlow")
    elif route == "git":
        install_tensorflow(session, VERSIONS[-2])
        install_beside_tensorflow(session, f"git+{ROOT.as_uri()}")
    elif route == "sdist":
        install_tensorflow(session, VERSIONS[-2])
        folder = Path(session.create_tmp())
        session.run("python", "-m", "build", "--quiet", "--sdist", "--outdir", str(folder))
        install_beside_tensorflow(session, str(next(folder.glob(ARTEFACTS["sdist"]))))
    else:
        install_tensorflow(session, "2.13")
        install_beside_tensorflow(session, ".")
    train_outside_checkout(session, "stock-ops" if route == "oldest" else "kernels")


@nox.session
def release(session: nox.Session) -> None:
    """Builds the manylinux wheel, the pure wheel and the sdist in dist/, and checks everything.

    That is each of those files, each TensorFlow, each way to install, and each Bazel.
    """
    session.install(*nox.project.dependency_groups(PROJECT, "release"))
    session.run("python", "-m", "build_support.release")
    session.run("make", "test-slow", "test-no-library", external=True)
    for check in "artefacts", "tests", "install", "bazel", "extras":
        session.notify(check)


@nox.session(venv_backend="micromamba", python=[PYTHONS[0], PYTHONS[-1]])
def artefacts(session: nox.Session) -> None:
    """Trains with each file in dist/, installed where there is no TensorFlow and no compiler."""
    session.install("--quiet", "uv")
    uv_pip = ["env", f"PATH={session.bin}", "python", "-m", "uv", "--quiet", "pip"]
    for artefact, pattern in ARTEFACTS.items():
        (file,) = (ROOT / "dist").glob(pattern)
        session.run(*uv_pip, "install", "--refresh-package=tf_gelu", str(file), external=True)
        train_outside_checkout(session, "kernels" if artefact == "manylinux" else "stock-ops")

        # Only the oldest Python has wheels of every supported TensorFlow.
        if artefact == "manylinux" and session.python == PYTHONS[0]:
            for version in VERSIONS[:-1]:
                session.run(*uv_pip, "install", f"tensorflow=={version}.*", external=True)
                train_outside_checkout(session)
        session.run(*uv_pip, "uninstall", "tf_gelu", "tensorflow", external=True)


@nox.session
@nox.parametrize(("version", "cuda"), [("7", True), ("9", False)])
def bazel(session: nox.Session, version: str, cuda: bool) -> None:
    """Builds the wheel and examples/serving with Bazel, and runs both. Arguments go to Bazel."""
    install_tensorflow(session, VERSIONS[-1], *nox.project.dependency_groups(PROJECT, "build"))
    tools = conda_environment(f"bazel-{version}", f"bazel={version}")
    session.env.update(JAVA_HOME=f"{tools}/lib/jvm", CONDA_PREFIX=str(tools))
    targets = ["//:wheel", "//examples/serving"]
    if version == "9":  # conda's Bazel has this cache in its own folder, within our repository
        targets.append("--repo_contents_cache=")
    if cuda:  # both must then still run under tensorflow-cpu
        nvcc = conda_environment("cuda", *CUDA) / "bin/nvcc"
        session.env.update(NVCC=str(nvcc), TF_GELU_CUDA_ARCHS="90")
        targets.append("--config=cuda")
    session.run(f"{tools}/bin/bazel", "--batch", "build", *session.posargs, *targets, external=True)
    install_beside_tensorflow(session, str(ROOT / "bazel-bin" / wheel.FILE_NAME))
    train_outside_checkout(session)

    model = str(Path(session.create_tmp(), "model"))
    session.run("python", "examples/serving/export.py", model)
    session.run("bazel-bin/examples/serving/run_model", model, external=True)

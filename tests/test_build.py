"""What the build decides and packs. These tests compile none of the kernels."""

import email
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from build_support import compiler, toolchain, wheel
from build_support.config import CONFIG, ROOT, BuildError, CannotBuild
from build_support.installed_tensorflow import NEWEST, find_tensorflow
from tests.helpers import fake_distribution

SETTINGS = ("CXX", "NVCC", "TF_GELU_CUDA", "TF_GELU_CUDA_ARCHS", "TF_GELU_KERNELS")


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def run_python(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *arguments]
    options = {"capture_output": True, "text": True}
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, **options)


def assert_refused(build, message):
    assert build.returncode == 1
    assert message in build.stderr
    assert "Traceback" not in build.stderr


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"CXX": "absent++"}, "'absent++' was not found. Install one (apt install g++)"),
        ({"NVCC": "absent", "TF_GELU_CUDA": "1"}, "'absent' was not found. Set NVCC"),
        ({"NVCC": "false", "TF_GELU_CUDA": "1"}, "cannot build the kernels"),
        ({"TF_GELU_CUDA": "maybe"}, "must be 0, 1 or unset"),
        ({"TF_GELU_CUDA_ARCHS": "8.0,fast"}, "has 'fast', which is not a CUDA architecture"),
    ],
)
def test_a_build_without_its_tools(environment, message):
    assert_refused(run_python("-m", "build_support.compiler", **environment), message)


def test_an_unsuitable_nvcc_is_passed_over_by_default(monkeypatch):
    monkeypatch.setenv("NVCC", "false")
    assert toolchain.find_cuda() is None


@pytest.fixture
def architecture_flags(monkeypatch, tmp_path):
    """The flags for a value of TF_GELU_CUDA_ARCHS, from an nvcc that knows five architectures."""
    monkeypatch.setenv("NVCC", script(tmp_path / "nvcc", "echo sm_75 sm_80 sm_86 sm_90 sm_120"))

    def flags(value):
        monkeypatch.setenv("TF_GELU_CUDA_ARCHS", value)
        return toolchain.find_cuda().architecture_flags

    return flags


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", [75, 80, 90, 120]),
        ("80,90", [80, 90]),
        ("8.0,9.0", [80, 90]),
        ("9.0;8.0;80", [80, 90]),
        (" 8.6 9.0a  12.0+PTX ", [86, 90, 120]),
        ("sm_86, compute_120", [86, 120]),
        ("Turing;Hopper+PTX", [75, 90]),
    ],
)
def test_cuda_architectures(architecture_flags, value, expected):
    machine_code = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in expected]
    ptx = f"-gencode=arch=compute_{expected[-1]},code=compute_{expected[-1]}"
    assert architecture_flags(value) == [*machine_code, ptx]


@pytest.mark.parametrize("value", ["8", "12", "8.0.1", "800", "8.0-9.0", "+PTX", "all"])
def test_nonsense_is_no_cuda_architecture(architecture_flags, value):
    with pytest.raises(BuildError, match="which is not a CUDA architecture"):
        architecture_flags(value)


def test_an_architecture_that_nvcc_lacks(architecture_flags):
    with pytest.raises(BuildError, match=r"sm_70, but .* knows only 75, 80, 86, 90, 120"):
        architecture_flags("7.0,8.0")


@pytest.mark.parametrize("upgraded", ["compiler", "host compiler"])
def test_the_object_cache_notices_a_new_compiler(upgraded, monkeypatch, tmp_path):
    def install(name, version):
        # It prints its version, or writes an empty file at its last argument, the output.
        body = f'[ "$1" = --version ] && echo {version} && exit; for last; do :; done; : > "$last"'
        return script(tmp_path / name, body)

    monkeypatch.setattr(compiler, "OBJECTS", tmp_path)
    source = tmp_path / "empty.cu"
    source.touch()
    command = [install("compiler", 1), "-ccbin", install("host compiler", 1), str(source)]
    first = compiler.compile_object(command)
    assert compiler.compile_object(command) == first
    install(upgraded, 2)
    assert compiler.compile_object(command) != first


def test_tensorflow_is_found_by_its_files_and_not_by_its_name(tmp_path):
    fake_distribution(tmp_path, "tensorflow-hub", "2.20.0", package="tensorflow_hub")
    assert find_tensorflow([str(tmp_path)]) is None
    fake_distribution(tmp_path, "tf_nightly", "2.20.3")
    found = find_tensorflow([str(tmp_path)])
    assert (found.distribution, found.minor) == ("tf-nightly", "2.20")


@pytest.fixture
def project(tmp_path):
    """A copy of the sources, with one more subpackage."""
    folder = tmp_path / "project"
    for name in ("build_support", "cc", "tf_gelu"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    (folder / "tf_gelu/nested").mkdir()
    (folder / "tf_gelu/nested/__init__.py").touch()
    return folder


def build_wheel(project, tensorflow=("tensorflow", f"{NEWEST}.0"), prelude="", **environment):
    """Builds as pip does, beside a fake TensorFlow. It has no headers, so compiling would fail."""
    fake_distribution(project.parent / "site", *tensorflow)
    code = f"import platform, setuptools.build_meta as backend; {prelude}\nbackend.build_wheel('.')"
    return run_python("-c", code, cwd=project, PYTHONPATH=project.parent / "site", **environment)


def read_wheel(project):
    """The wheel's file name, the package's files and the metadata."""
    (path,) = project.glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA")))
    files = {name for name in names if name.startswith("tf_gelu/")}
    return path.name, files, email.message_from_bytes(metadata)


@pytest.mark.parametrize(
    ("situation", "cause"),
    [
        ({"tensorflow": ("tensorflow-rocm", "2.15.0")}, "this is tensorflow-rocm 2.15.0"),
        ({"tensorflow": ("tf-nightly", f"{NEWEST}.0.dev20260101")}, "this is tf-nightly"),
        ({"prelude": "platform.machine = lambda: 'riscv64'"}, "this is linux on riscv64"),
        ({"PATH": ""}, "the C++ compiler 'c++' was not found"),
        ({"TF_GELU_KERNELS": "0", "CXX": "absent++"}, ""),
    ],
)
def test_a_wheel_that_was_built_beside_a_tensorflow_requires_none(project, situation, cause):
    build = build_wheel(project, **situation)
    assert build.returncode == 0, build.stderr
    assert cause in build.stderr
    name, _, metadata = read_wheel(project)
    assert name.endswith("-py3-none-any.whl")
    assert metadata.get_all("Requires-Dist") == CONFIG.DEPENDENCIES


def test_a_build_that_asked_for_tensorflow_requires_it(project):
    """The first step finds none. The second finds the one that the installer then added."""
    hide = "import build_support.installed_tensorflow as t; t.find_tensorflow = lambda path: None"
    first = f"{hide}; import setuptools.build_meta as b; print(b.get_requires_for_build_wheel())"
    assert "tensorflow>=" in run_python("-c", first, cwd=project).stdout
    build_wheel(project, TF_GELU_KERNELS="0")
    assert read_wheel(project)[2].get_all("Requires-Dist") == [*CONFIG.DEPENDENCIES, "tensorflow"]


def test_nvcc_gets_the_compiler_behind_a_launcher(monkeypatch, tmp_path):
    monkeypatch.setenv("NVCC", script(tmp_path / "nvcc", "echo sm_90"))
    monkeypatch.setenv("CXX", "env g++ -O1")
    assert toolchain.find_cuda().nvcc[1:] == ["-ccbin", "g++"]


def test_other_operating_systems_get_no_kernels(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(CannotBuild, match=r"need Linux .* but this is darwin"):
        toolchain.find_cxx()


def test_a_failing_compiler_leaves_a_wheel_without_a_library(project):
    build = build_wheel(project, CXX="false", TF_GELU_CUDA="0")
    assert "installing without kernels" in build.stderr
    assert not [name for name in read_wheel(project)[1] if name.endswith(".so")]


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"TF_GELU_KERNELS": "1", "PATH": ""}, "'c++' was not found"),
        ({"TF_GELU_KERNELS": "1", "TF_GELU_CUDA": "0", "CXX": "false"}, "this command failed"),
        ({"TF_GELU_CUDA": "1", "NVCC": "absent"}, "'absent' was not found"),
        ({"CXX": "absent++"}, "'absent++' was not found"),
        ({"TF_GELU_KERNELS": "yes"}, "must be 0, 1 or unset"),
    ],
)
def test_an_install_fails_when_it_cannot_do_as_asked(project, environment, message):
    assert_refused(build_wheel(project, **environment), message)


def test_both_packers_yield_the_same_package(project):
    stale = project / "build/lib/tf_gelu/deleted.py"
    stale.parent.mkdir(parents=True)
    stale.touch()
    build_wheel(project, TF_GELU_KERNELS="0")
    name, files, metadata = read_wheel(project)
    assert {"tf_gelu/nested/__init__.py", "tf_gelu/py.typed"} <= files

    (project / name).unlink()
    run_python("-m", wheel.__name__, ".", cwd=project)
    _, our_files, our_metadata = read_wheel(project)
    assert our_files == files
    for field in ("Name", "Version", "Requires-Python", "Requires-Dist", "Classifier"):
        assert our_metadata.get_all(field) == metadata.get_all(field)

"""The built library, and what goes wrong around it. Each fault gets a fresh process."""

import os
import shutil
import subprocess
import sys

import pytest

from build_support import toolchain
from tests.helpers import ROOT, python
from tf_gelu import _loader, _private

LIBRARY = next(iter(_loader.LIBRARIES.values()))


def symbols(*flags):
    return subprocess.check_output(["nm", "-D", *flags, LIBRARY], text=True)


def test_the_library_exports_nothing_and_needs_neither_python_nor_cuda():
    assert symbols("--defined-only") == ""
    assert not [name for name in symbols("-u").split() if name.startswith(("cu", "__cuda", "Py"))]
    assert "libcuda" not in subprocess.check_output(["readelf", "-d", LIBRARY], text=True)


@pytest.mark.skipif("TF_GELU_CUDA" not in os.environ, reason="the build may have CUDA or not")
def test_gpu_kernels_are_registered_as_asked():
    expected = {"CPU", "GPU"} if os.environ["TF_GELU_CUDA"] == "1" else {"CPU"}
    for op in _loader.OPS:
        assert _private.kernel_devices(op) == expected


@pytest.fixture
def unbuilt(tmp_path):
    shutil.copytree(_loader.FOLDER, tmp_path / "tf_gelu", ignore=shutil.ignore_patterns("*.so"))
    return tmp_path


def test_unbuilt_checkout(unbuilt):
    output = python("import tf_gelu", cwd=unbuilt, status=1)
    assert "ImportError" in output
    assert f"pip install -e {unbuilt}" in output


def test_library_for_another_tensorflow(unbuilt):
    (unbuilt / "tf_gelu/kernels-tf2.3.so").write_text("loading this would be another error")
    output = python(
        "import tensorflow as tf; print(tf.__version__, end='!'); import tf_gelu",
        cwd=unbuilt,
        status=1,
    )
    running = output.partition("!")[0].split()[-1]
    assert (
        f"ImportError: tf_gelu was built for TensorFlow 2.3, but this is TensorFlow {running}"
        in output
    )
    assert "--no-cache-dir" in output


def test_another_library_has_registered_gelu(tmp_path):
    other = shutil.copy(LIBRARY, tmp_path / "other.so")
    output = python(
        "import sys, tensorflow as tf; tf.load_op_library(sys.argv[1]); import tf_gelu",
        other,
        status=1,
    )
    assert "ImportError: Another library has already registered the op Gelu" in output


def test_keras_on_another_backend():
    pytest.importorskip("jax")
    output = python("import tf_gelu", status=1, KERAS_BACKEND="jax")
    assert "ImportError: tf_gelu needs the TensorFlow backend of Keras, not 'jax'" in output
    assert "KERAS_BACKEND=tensorflow" in output


def test_unknown_instruction_set():
    output = python("import tf_gelu; tf_gelu.gelu(1.0)", status=1, TF_GELU_ISA="mmx")
    assert "TF_GELU_ISA is 'mmx', but this processor has: " in output


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"CXX": "absent++"}, "'absent++' was not found. Install one (apt install g++)"),
        ({"NVCC": "absent", "TF_GELU_CUDA": "1"}, "'absent' was not found. Set NVCC"),
        ({"NVCC": "false", "TF_GELU_CUDA": "1"}, "cannot build the kernels"),
        ({"TF_GELU_CUDA": "maybe"}, "must be 0, 1 or unset"),
    ],
)
def test_a_build_without_its_tools(environment, message):
    command = [sys.executable, "-m", "build_support.compiler"]
    build = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert build.returncode == 1
    assert message in build.stderr
    assert "Traceback" not in build.stderr


def test_an_unsuitable_nvcc_is_passed_over_by_default(monkeypatch):
    monkeypatch.setenv("NVCC", "false")
    monkeypatch.delenv("TF_GELU_CUDA", raising=False)
    assert toolchain.find_cuda() is None


def test_the_wheel_requires_the_tensorflow_that_was_found(tmp_path):
    def find(version):
        info = tmp_path / version / f"tensorflow_cpu-{version}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: tensorflow_cpu\nVersion: {version}\n")
        return toolchain.find_tensorflow([str(info.parent)])

    assert find("2.20.3").requirement == "tensorflow-cpu>=2.20,<2.21"
    with pytest.raises(SystemExit, match=r"2\.15\.0 is not supported. Run: pip install"):
        find("2.15.0")

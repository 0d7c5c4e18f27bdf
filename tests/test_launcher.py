"""`python -m tf_gelu run` against plain `python`."""

import os
import re
import subprocess
import sys

import pytest

from tf_gelu._runtime import library

SURROUNDINGS = """
import sys, __main__
print(__name__, __file__, __package__, __main__.__dict__ is globals(), sys.argv, sys.path)
print(sys.flags.optimize, "tensorflow" in sys.modules, type(__builtins__), type(__loader__))
import atexit
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
sys.exit(3)
"""


def run(folder, *arguments):
    path = {"PYTHONPATH": str(library.FOLDER.parent)}
    options = {"cwd": folder, "env": os.environ | path, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *arguments], **options)


@pytest.mark.parametrize("program", [["folder/train.py"], ["-m", "folder.train"]])
def test_the_program_sees_what_it_sees_under_plain_python(program, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/train.py").write_text(SURROUNDINGS)
    arguments = [*program, "--quiet", "-m", "--", "a b", "--help"]
    plain, ours = (
        run(tmp_path, "-O", *arguments),
        run(tmp_path, "-O", "-m", "tf_gelu", "run", *arguments),
    )
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, plain.stdout, "")


def test_a_missing_script(tmp_path):
    result = run(tmp_path, "-m", "tf_gelu", "run", "absent.py")
    assert result.returncode == 2
    assert "there is no script" in result.stderr


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("first", "flags"), [("tensorflow", []), ("tf_keras", []), ("tf_gelu", ["--quiet"])]
)
def test_the_program_is_patched_and_keeps_its_settings(first, flags, tmp_path):
    (tmp_path / "train.py").write_text(
        f"""if True:
        import os
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
        import {first}, tensorflow as tf, tf_keras
        tf.config.threading.set_intra_op_parallelism_threads(1)  # fails once TensorFlow has started
        assert tf.keras.Model is tf_keras.Model
        assert "tf_gelu" in tf.nn.gelu.__code__.co_filename
        tf.function(tf.keras.layers.Dense(2, "gelu", name="mine"))(tf.ones([1, 2]))
        if os.fork() == 0:
            __import__("atexit")._run_exitfuncs(), os._exit(0)
        os.wait()
        raise KeyError("the end")
        """
    )
    result = run(tmp_path, "-m", "tf_gelu", "run", *flags, "train.py")
    assert result.returncode == 1
    assert "KeyError: 'the end'" in result.stderr
    assert len(re.findall("\nmine .* kernel ", result.stderr)) == (not flags), result.stderr

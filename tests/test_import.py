"""What the import needs of TensorFlow, and what it leaves alone."""

import platform
import re

import pytest
import tensorflow as tf

from tests.helpers import fake_distribution, python
from tf_gelu._runtime import internals, library


def test_an_old_tensorflow_gets_a_clear_message():
    output = python("import tensorflow as tf; tf.__version__ = '2.12.1'; import tf_gelu", status=1)
    assert "ImportError: tf_gelu needs TensorFlow 2.13 or later, but this is 2.12.1." in output


def test_the_loss_of_optional_private_names_costs_only_their_features(tmp_path):
    with open(internals.__file__) as source:
        optional = re.findall(r'_optional\("(.*?)"', source.read())
    assert len(optional) > 10
    assert all(map(internals._optional, optional))  # this TensorFlow has them all
    python(
        """
        import pkgutil, sys, numpy as np, tensorflow as tf
        found = pkgutil.resolve_name
        pkgutil.resolve_name = lambda name: found(name + "_gone" * (name[11:] in sys.argv))
        import tf_gelu
        from tests.helpers import normal, step_of
        assert tf_gelu._runtime.internals.write_fingerprint is None

        w, x = normal(4, 4, dtype="float16", scale=0.3), normal(3, 4, dtype="float16")
        step = step_of(lambda x: tf.nn.gelu(x) @ w, w)
        expected = step(x)[1][1]
        with tf_gelu.patch():
            for run in step, tf.function(step), tf.function(step, jit_compile=True):
                np.testing.assert_allclose(run(x)[1][1], expected, atol=0.05)
        np.testing.assert_allclose(tf.vectorized_map(tf_gelu.gelu, x), tf.nn.gelu(x), atol=0.01)
        """,
        *optional,
    )


def test_two_distributions_in_one_folder_are_reported(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(tf, "__file__", str(tmp_path / "tensorflow/__init__.py"))
    fake_distribution(tmp_path, "tensorflow-cpu", "2.21.0")
    fake_distribution(tmp_path, "tensorflow-hub", "0.16.1", package="tensorflow_hub")
    library.warn_of_two_tensorflows()
    assert not recwarn
    fake_distribution(tmp_path, "tensorflow", "2.22.1")
    with pytest.warns(match="tensorflow-2.22.1 and tensorflow_cpu-2.21.0 share one folder"):
        library.warn_of_two_tensorflows()


@pytest.mark.kernels
def test_our_mixed_precision_list_yields_to_the_users():
    python(
        """
        import ctypes, os, tensorflow as tf
        before = dict(os.environ)
        import tf_gelu
        from tests.helpers import normal, rewritten
        assert os.environ == before
        tf.config.optimizer.set_experimental_options({"auto_mixed_precision_onednn_bfloat16": True})

        def types():
            step = tf.function(lambda x: tf_gelu.gelu(x @ x) @ x)
            nodes = (node for node in rewritten(step, normal(8, 8)) if "T" in node.attr)
            return {n.op.removeprefix("_Mkl"): tf.as_dtype(n.attr["T"].type) for n in nodes}

        first = types()
        assert first["Gelu"] == first["MatMul"] == tf.bfloat16, first
        os.environ["TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_DENYLIST_ADD"] = "Gelu"
        second = types()
        assert (second["Gelu"], second["MatMul"]) == (tf.float32, tf.bfloat16), second
        """,
        TF_ENABLE_ONEDNN_OPTS="1",
        CUDA_VISIBLE_DEVICES="",
    )


@pytest.mark.kernels
@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has an x87 unit")
def test_the_float64_tables_do_not_depend_on_the_precision_of_the_x87_unit():
    code = """
        import ctypes, hashlib, sys, numpy as np, tensorflow as tf, tf_gelu
        libm, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint16 * 16)()
        x = tf.constant(np.linspace(-9, 9, 5000))
        libm.fegetenv(state)
        state[0] = int(sys.argv[1], 16)  # the control word
        libm.fesetenv(state)
        with tf.device("CPU"):
            y = tf_gelu.gelu(x).numpy()
        libm.fegetenv(state)
        assert state[0] == int(sys.argv[1], 16)
        print(hashlib.sha256(y.tobytes()).hexdigest())
    """
    assert python(code, "37f").split()[-1] == python(code, "27f").split()[-1]

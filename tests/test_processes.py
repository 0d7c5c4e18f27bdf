"""Settings that hold for a whole process."""

import json
import socket

import numpy as np
import pytest

from tests.helpers import finish, python, start_python
from tf_gelu._runtime import kernels, library

PYTEST = "import sys, pytest; sys.exit(pytest.main(['-p', 'no:cacheprovider', *sys.argv[1:]]))"
INSTRUCTION_SET = kernels.instruction_set() if library.module else None
LOWER = {"avx512": ["avx2", "sse2"], "avx2": ["sse2"]}.get(INSTRUCTION_SET, [])


@pytest.mark.parametrize("name", LOWER)
def test_accuracy_on_lower_instruction_sets(name):
    check = f"from tf_gelu._runtime import kernels; assert kernels.instruction_set() == '{name}'; "
    tests = ["tests/test_accuracy.py", "tests/test_fused.py", "-k", "accuracy or eager"]
    assert " passed" in python(check + PYTEST, *tests, TF_GELU_ISA=name)


def test_legacy_keras():
    pytest.importorskip("tf_keras")
    check = "import tf_gelu, tf_keras; assert issubclass(tf_gelu.GELU, tf_keras.layers.Layer); "
    assert " passed" in python(check + PYTEST, "tests/test_keras.py", TF_USE_LEGACY_KERAS="1")


@pytest.mark.kernels
def test_import_is_quiet_and_the_report_is_complete():
    output = python(
        """
        import runpy, sys, tensorflow as tf, tf_gelu
        assert "tf2onnx" not in sys.modules
        tf.config.threading.set_intra_op_parallelism_threads(1)  # fails once TensorFlow has started
        runpy.run_module("tf_gelu", run_name="__main__")
        """
    )
    for fact in (
        "built for TensorFlow: 2.",
        "instruction set: ",
        "CUDA kernels: ",
        "CPU:0: runs fused kernels, with right results",
    ):
        assert fact in output


TRAIN = """
    import json, sys, numpy as np, tensorflow as tf, tf_gelu

    tf.config.set_visible_devices([], "GPU")
    tf.config.experimental.enable_op_determinism()
    if sys.argv[1] == "mirrored":
        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    elif sys.argv[1] == "workers":
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    else:
        strategy = tf.distribute.get_strategy()

    random = np.random.default_rng(0)
    data = tf.constant(random.normal(size=(100_000, 4)))
    with strategy.scope():
        summed = tf.VariableAggregation.SUM
        weights = [tf.Variable(random.normal(size=4), aggregation=summed) for _ in range(2)]

    def step():
        replica = tf.distribute.get_replica_context()
        shards = tf.reshape(data, [replica.num_replicas_in_sync, -1, 4])
        x = shards[replica.replica_id_in_sync_group]
        with tf.GradientTape() as tape:
            y = tf_gelu.bias_gelu(tf_gelu.gelu(x * weights[0]), weights[1])
            loss = tf.reduce_sum(tf_gelu.geglu(y, x) ** 2) / 100_000
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(0.01 * gradient)

    train = tf.function(lambda: strategy.run(step))
    with tf_gelu.count_kernels() as counts:
        for _ in range(5):
            train()
    assert len(counts) == 6, counts
    print("weights", json.dumps([weight.numpy().tolist() for weight in weights]))
"""


def weights(output):
    (line,) = (line for line in output.splitlines() if line.startswith("weights"))
    return json.loads(line.removeprefix("weights"))


@pytest.mark.kernels
def test_strategies_train_to_the_same_weights():
    alone = weights(python(TRAIN, "alone"))
    assert weights(python(TRAIN, "alone")) == alone
    np.testing.assert_allclose(weights(python(TRAIN, "mirrored")), alone, rtol=1e-12)

    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in (0, 1)]
    workers = [
        start_python(TRAIN, "workers", TF_CONFIG=json.dumps(c), no_proxy="127.0.0.1")
        for c in configs
    ]
    try:
        for worker in workers:
            np.testing.assert_allclose(weights(finish(worker)), alone, rtol=1e-12)
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.kernels
def test_the_thread_count_does_not_change_a_bit():
    code = """
        import hashlib, tensorflow as tf, tf_gelu
        from tests.helpers import normal
        x = normal(5000, 77, scale=6)
        results = tf_gelu.raw_ops.BiasGeluGrad(gradients=x, features=x, bias=x[0])
        print(hashlib.sha256(b"".join(r.numpy().tobytes() for r in results)).hexdigest())
    """
    one, five = (python(code, TF_NUM_INTRAOP_THREADS=n).split()[-1] for n in "15")
    assert len(one) == 64
    assert one == five

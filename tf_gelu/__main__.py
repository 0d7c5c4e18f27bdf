"""`python -m tf_gelu` prints what a bug report needs, and checks the kernels."""

import math
import platform
import sys

import tensorflow as tf

import tf_gelu
from tf_gelu import _loader, _runtime


def check(device: str) -> bool:
    """Compares value and gradient with the standard library's erfc, eagerly and in a graph."""
    points = [-9.0, -1.0, 0.0, 0.5, 3.0]
    cdf = [math.erfc(-x / math.sqrt(2)) / 2 for x in points]
    expected = [x * p for x, p in zip(points, cdf, strict=True)]
    expected += [
        p + x * math.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        for x, p in zip(points, cdf, strict=True)
    ]

    def step(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf_gelu.gelu(x)
        return tf.concat([y, tape.gradient(y, x)], 0)

    with tf.device(device), tf_gelu.count_kernels() as counts:
        results = [f(tf.constant(points)).numpy() for f in (step, tf.function(step))]
    right = all(
        math.isclose(got, want, rel_tol=1e-5)
        for result in results
        for got, want in zip(result, expected, strict=True)
    )
    ran = "fused kernels" if counts == {"Gelu": 2, "GeluGrad": 2} else "stock ops"
    print(f"self-check on {device}: {'passed' if right else 'FAILED'}, with {ran}")
    return right


def main() -> int:
    print(f"tf_gelu {tf_gelu.__version__} in {_loader.FOLDER}")
    print(f"built for TensorFlow: {', '.join(_loader.LIBRARIES)}")
    keras = sys.modules[tf.keras.layers.Layer.__module__.partition(".")[0]]
    print(f"running: TensorFlow {tf.__version__}, {keras.__name__} {keras.__version__}")
    print(f"system: Python {platform.python_version()}, {platform.platform()}")
    print(f"instruction set: {_runtime.instruction_set()}")
    print(f"CUDA kernels: {'yes' if _runtime.built_with_cuda() else 'no'}")
    passed = [check(device.name) for device in tf.config.list_logical_devices()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Trains with an installed tf_gelu. noxfile.py runs it where there is no pytest.

Usage: python train_one_step.py kernels|stock-ops, to say what the training must run on.
"""

import platform
import sys

import numpy as np
import tensorflow as tf

import tf_gelu

runs_on = sys.argv[1]
expected_counts = {"kernels": {"Gelu": 1, "GeluGrad": 1}, "stock-ops": {}}[runs_on]

assert "site-packages" in tf_gelu.__file__
dense = tf.keras.layers.Dense(1, kernel_initializer="ones", use_bias=False)
model = tf.keras.Sequential([tf.keras.Input((1,)), dense, tf_gelu.GELU()])
model.compile(tf.keras.optimizers.SGD(0.1), "mse", jit_compile=False)
with tf_gelu.count_kernels() as counts:
    model.train_on_batch(np.ones((1, 1)), np.zeros((1, 1)))
assert counts == expected_counts, counts

# The weight starts at 1, and the loss gelu(w)² has the gradient 2 gelu(1) gelu'(1) there.
np.testing.assert_allclose(dense.get_weights(), 1 - 0.1 * 2 * 0.8413447461 * 1.083315471, rtol=1e-6)
print(f"trained on {runs_on}: TensorFlow {tf.__version__}, Python {platform.python_version()}")

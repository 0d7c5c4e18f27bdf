"""Run by noxfile.py against an installed wheel, where pytest is absent."""

import numpy as np
import tensorflow as tf

import tf_gelu

assert "site-packages" in tf_gelu.__file__
dense = tf.keras.layers.Dense(1, kernel_initializer="ones", use_bias=False)
model = tf.keras.Sequential([tf.keras.Input((1,)), dense, tf_gelu.GELU()])
model.compile(tf.keras.optimizers.SGD(0.1), "mse", jit_compile=False)
with tf_gelu.count_kernels() as counts:
    model.train_on_batch(np.ones((1, 1)), np.zeros((1, 1)))
assert counts == {"Gelu": 1, "GeluGrad": 1}, counts
np.testing.assert_allclose(dense.get_weights(), 1 - 0.1 * 2 * 0.8413447461 * 1.083315471, rtol=1e-6)
print(f"trained with TensorFlow {tf.__version__}")

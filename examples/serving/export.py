"""Writes the SavedModel that run_model.cc runs. Usage: python export.py FOLDER"""

import sys

import tensorflow as tf

import tf_gelu


@tf.function(input_signature=[tf.TensorSpec([None], tf.float32, name="x")])
def serve(x: tf.Tensor) -> tf.Tensor:
    return tf_gelu.gelu(x)


if __name__ == "__main__":
    tf.saved_model.save(tf.Module(), sys.argv[1], signatures=serve)

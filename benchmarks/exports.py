"""Runs an exported feed-forward block where our kernels do not. It must not import tf_gelu."""

import os
from pathlib import Path

import tensorflow as tf

from benchmarks import data, peers
from benchmarks.timing import Work

ROWS, WIDTH, HIDDEN = 12544, 96, 384


def run(folder: str, consumer: str, form: str, dtype: str) -> Work:
    path, threads = Path(folder), int(os.environ["OMP_NUM_THREADS"])
    x = data.array(ROWS * WIDTH, "float32").reshape(ROWS, WIDTH)
    if consumer == "TFLite":
        interpreter = tf.lite.Interpreter(str(path / "model.tflite"), num_threads=threads)
        index = interpreter.get_input_details()[0]["index"]
        interpreter.resize_tensor_input(index, x.shape)
        interpreter.allocate_tensors()
        return lambda: (interpreter.set_tensor(index, x), interpreter.invoke())
    if consumer == "ONNX Runtime":
        session = peers.onnx_session(str(path / "model.onnx"))
        return lambda: session.run(None, {session.get_inputs()[0].name: x})
    if consumer == "OpenVINO":
        import openvino

        core = openvino.Core()
        compiled = core.compile_model(
            core.read_model(path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
        )
        return lambda: compiled(x)

    model, tensor = tf.saved_model.load(folder), tf.constant(x)

    @tf.function
    def gradients(x: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model.serve(x)))
        return list(tape.gradient(loss, model.trainable_variables))

    if consumer == "TensorFlow, fine-tuning":
        return lambda: gradients(tensor)
    return lambda: model.serve(tensor)

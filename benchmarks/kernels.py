"""Single calls in TensorFlow. `who` names the activation, and `how` is eager, graph or xla."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

import tf_gelu
from benchmarks import data, exports
from benchmarks.timing import Work

Activation = Callable[..., tf.Tensor]


def stock(x: tf.Tensor, form: str = "none") -> tf.Tensor:
    return x * tf.sigmoid(1.702 * x) if form == "quick" else tf.nn.gelu(x, form == "tanh")


ACTIVATIONS: dict[str, Activation] = {
    "ours": tf_gelu.gelu,
    "composed": tf_gelu.gelu,  # the gate or the bias stays a separate op, unless the call is traced
    "stock": stock,
    "relu": lambda x, form="none": tf.nn.relu(x),
}


def compiled(function: Callable[..., Any], how: str, *arguments: Any) -> Work:
    if how != "eager":
        function = tf.function(function, jit_compile=how == "xla", autograph=False)
    return functools.partial(function, *arguments)


def _gradient(function: Callable[..., tf.Tensor], upstream: tf.Tensor, *xs: tf.Tensor) -> Any:
    with tf.GradientTape() as tape:
        tape.watch(xs)
        y = function(*xs)
    return y, tape.gradient(y, xs, upstream)


def kernel(
    who: str, how: str, form: str, dtype: str, backward: bool, size: int, inputs: str
) -> Work:
    x = tf.constant(data.array(size, dtype, inputs))
    return call(
        who, how, form, x, tf.constant(data.array(size, dtype, seed=1)) if backward else None
    )


def call(who: str, how: str, form: str, x: tf.Tensor, g: tf.Tensor | None = None) -> Work:
    """The forward pass or, given an upstream gradient, the backward pass."""
    activation = ACTIVATIONS[who]
    if g is None:
        return compiled(lambda x: activation(x, form), how, x)
    if how != "eager":
        return compiled(lambda g, x: _gradient(lambda x: activation(x, form), g, x)[1], how, g, x)
    if who == "relu":
        return lambda: tf.raw_ops.ReluGrad(gradients=g, features=x)
    return lambda: tf_gelu.raw_ops.GeluGrad(gradients=g, features=x, approximate=form)


def _fused(who: str, op: str, form: str) -> Activation:
    if who == "ours":
        return functools.partial(getattr(tf_gelu, op), approximate=form)
    activation = ACTIVATIONS[who]
    if op == "geglu":
        return lambda gate, value: activation(gate, form) * value
    return lambda features, bias: activation(tf.nn.bias_add(features, bias), form)


def fused(who: str, how: str, op: str, form: str, dtype: str, size: int, columns: int) -> Work:
    operands = map(tf.constant, data.fused_operands(op, dtype, size, columns))
    return compiled(functools.partial(_gradient, _fused(who, op, form)), how, *operands)


def entry_point(who: str, entry: str, size: int) -> Work:
    """One forward call of the exact form, in each way that users make it."""
    x = tf.constant(data.array(size, "float32").reshape(-1, 1024))
    function = {"ours": tf_gelu.gelu, "stock": tf.nn.gelu, "relu": tf.nn.relu}[who]
    if entry == "eager, under `patch()`" and who == "ours":
        with tf_gelu.patch():
            function = tf.nn.gelu
            function(x)
    if entry == "Keras layer":
        function = tf_gelu.GELU() if who == "ours" else tf.keras.layers.Activation(function)
    return compiled(function, "graph" if entry == "`tf.function`" else "eager", x)


def export(who: str, folder: str, consumer: str, form: str, dtype: str) -> None:
    """Writes the files that benchmarks/exports.py runs."""
    keras = tf.keras
    hidden = keras.layers.Dense(exports.HIDDEN, lambda x: ACTIVATIONS[who](x, form), dtype=dtype)
    last = keras.layers.Dense(exports.WIDTH, dtype=dtype)
    model = keras.Sequential([keras.Input((exports.WIDTH,)), hidden, last])
    model(tf.ones([1, exports.WIDTH]))
    with contextlib.redirect_stdout(None):
        model.export(folder, verbose=False)
        if consumer == "ONNX Runtime":
            model.export(f"{folder}/model.onnx", format="onnx", verbose=False)
        if consumer == "TFLite":
            flatbuffer = tf.lite.TFLiteConverter.from_keras_model(model).convert()
            Path(folder, "model.tflite").write_bytes(flatbuffer)

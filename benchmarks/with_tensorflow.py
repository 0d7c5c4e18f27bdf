"""Work for the contenders that run in TensorFlow."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import tf_gelu
from benchmarks import data
from benchmarks.turns import Work
from examples import pinn

Activation = Callable[..., tf.Tensor]


def stock(x: tf.Tensor, form: str = "none") -> tf.Tensor:
    return x * tf.sigmoid(1.702 * x) if form == "quick" else tf.nn.gelu(x, form == "tanh")


ACTIVATIONS: dict[str, Activation] = {
    "ours": tf_gelu.gelu,
    "composed": tf_gelu.gelu,  # with the gate or the bias as a separate op
    "stock": stock,
    "relu": lambda x, form="none": tf.nn.relu(x),
}


def _compiled(function: Callable[..., Any], how: str, *arguments: Any) -> Work:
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
    activation = ACTIVATIONS[who]
    if not backward:
        return _compiled(lambda x: activation(x, form), how, x)
    g = tf.constant(data.array(size, dtype, seed=1))
    if how != "eager":
        return _compiled(lambda g, x: _gradient(lambda x: activation(x, form), g, x)[1], how, g, x)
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


def fused(who: str, how: str, op: str, form: str, dtype: str, size: int) -> Work:
    operands = map(tf.constant, data.fused_operands(op, dtype, size))
    return _compiled(functools.partial(_gradient, _fused(who, op, form)), how, *operands)


# Rows, width, hidden width and number of blocks.
MODELS = {
    "BERT-base feed-forward": (1024, 768, 3072, 1),
    "narrow blocks": (12544, 96, 384, 3),
    "gated feed-forward": (1024, 768, 2048, 1),
    "Dense(512)": (2048, 512, 512, 1),
    "Dense(512), inference": (2048, 512, 512, 1),
}


def step(who: str, how: str, model: str) -> Work:
    if model == "differential equation":
        return _compiled(pinn.Solver(ACTIVATIONS[who]).step, how)
    rows, width, hidden, blocks = MODELS[model]
    dense = tf.keras.layers.Dense
    y = inputs = tf.keras.Input((width,))
    for _ in range(blocks):
        if model.startswith("gated"):
            gate = tf.keras.layers.Lambda(
                lambda pair: _fused(who, "geglu", "none")(*pair), (hidden,)
            )
            y = gate([dense(hidden)(y), dense(hidden)(y)])
        else:
            y = dense(hidden, ACTIVATIONS[who])(y)
        y = y if model.startswith("Dense") else dense(width)(y)
    network = tf.keras.Model(inputs, y)

    def train(x: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(network(x)))
        weights = network.trainable_variables
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(1e-4 * gradient)

    x = tf.constant(data.array(rows * width, "float32").reshape(rows, width))
    return _compiled(network if "inference" in model else train, how, x)


def peak_bytes(who: str, how: str, model: str) -> int:
    """What a step allocates at its peak, beyond the weights and the input."""
    work = step(who, how, model)
    work()
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    work()
    return int(tf.config.experimental.get_memory_info("CPU:0")["peak"] - before)

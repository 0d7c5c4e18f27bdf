"""Stacks of feed-forward blocks, with what real models put after a GELU or around it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks import data

keras = tf.keras
Model = tuple[Any, Any]  # a network and its inputs


class ResponseNormalization(keras.layers.Layer):  # type: ignore[name-defined]
    """ConvNeXt V2's: each channel is scaled by its norm over that of the average channel."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.gamma, self.beta = (self.add_weight(shape=shape[-1:]) for _ in range(2))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        norms = tf.norm(x, axis=0, keepdims=True)
        scale = norms / (tf.reduce_mean(norms, -1, keepdims=True) + 1e-6)
        return self.gamma * (x * scale) + self.beta + x


AFTER_GELU: dict[str, Callable[[Any], Any]] = {
    "dropout": lambda y: keras.layers.Dropout(0.1)(y, training=True),
    "layer norm": lambda y: keras.layers.LayerNormalization()(y),
    "batch norm": lambda y: keras.layers.BatchNormalization()(y, training=True),
    "response norm": lambda y: ResponseNormalization()(y),
}


def blocks(
    rows: int, width: int, hidden: int, count: int, gated: bool = False, after: str = ""
) -> Model:
    """Residual feed-forward blocks, as any library would write them."""
    y = inputs = keras.Input((width,))
    for _ in range(count):
        activated = keras.layers.Dense(hidden, "gelu", use_bias=not gated)(y)
        if gated:
            activated *= keras.layers.Dense(hidden, use_bias=False)(y)
        if after:
            activated = AFTER_GELU[after](activated)
        y += keras.layers.Dense(width)(activated)
    x = tf.constant(data.array(rows * width, "float32").reshape(rows, -1))
    return keras.Model(inputs, y), x


class Branches(keras.layers.Layer):  # type: ignore[name-defined]
    """Each block is in a cond, as with stochastic depth. All of them run."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.blocks = layers

    def call(self, x: tf.Tensor) -> tf.Tensor:
        for block in self.blocks:
            x = tf.cond(tf.math.is_finite(x[0, 0]), lambda b=block, x=x: b(x), lambda x=x: x)
        return x


class Loop(keras.layers.Layer):  # type: ignore[name-defined]
    """One block that is applied again and again."""

    def __init__(self, block: Any, count: int) -> None:
        super().__init__()
        self.block, self.count = block, count

    def call(self, x: tf.Tensor) -> tf.Tensor:
        loop = tf.while_loop(
            lambda _: True, lambda x: [self.block(x)], [x], maximum_iterations=self.count
        )
        return tf.nest.flatten(loop)[0]


def in_conds(rows: int, width: int, hidden: int, count: int) -> Model:
    models = [blocks(rows, width, hidden, 1) for _ in range(count)]
    return Branches([block for block, _ in models]), models[0][1]


def in_a_loop(rows: int, width: int, hidden: int, count: int) -> Model:
    block, x = blocks(rows, width, hidden, 1)
    return Loop(block, count), x

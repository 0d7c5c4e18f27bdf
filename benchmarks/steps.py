"""Training steps of whole models, with our GELU, with stock GELU and with ReLU."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_gelu
from benchmarks import data
from benchmarks.blocks import Model, blocks, in_a_loop, in_conds
from benchmarks.kernels import compiled
from benchmarks.timing import CONTENDERS, Work, summary
from examples import pinn
from tf_gelu._compare import measure

keras = tf.keras


def convolutions(batch: int, side: int, channels: int, count: int) -> Model:
    layers = [keras.layers.Conv2D(channels, 3, 1, "same", activation="gelu") for _ in range(count)]
    images = data.array(batch * side * side * channels, "float32").reshape(batch, side, side, -1)
    return keras.Sequential([keras.Input(images.shape[1:]), *layers]), tf.constant(images)


def from_hub(name: str, inputs: dict[str, Any] | tf.Tensor, **config: Any) -> Model:
    """A keras-hub backbone: a pretrained one by its preset, or else a new one of this class."""
    import keras_hub

    if not config:
        return keras_hub.models.Backbone.from_preset(f"hf://{name}"), inputs
    return getattr(keras_hub.models, name)(**config), inputs


def text(batch: int, *prefixes: str, segments: bool = False, length: int = 128) -> dict[str, Any]:
    tokens = tf.constant(np.random.default_rng(0).integers(1, 999, (batch, length), np.int32))
    inputs = {"segment_ids": 0 * tokens} if segments else {}
    for prefix in prefixes or [""]:
        inputs |= {f"{prefix}token_ids": tokens, f"{prefix}padding_mask": tf.ones_like(tokens)}
    return inputs


SMALL = {"num_layers": 4, "hidden_dim": 128}
TEXT = {**SMALL, "vocabulary_size": 1000, "intermediate_dim": 512, "dropout": 0}
MODELS: dict[str, Callable[[], Model]] = {
    "3 narrow blocks": lambda: blocks(12544, 96, 384, 3),
    "12 narrow blocks": lambda: blocks(3136, 96, 384, 12),
    "6 BERT-wide blocks": lambda: blocks(512, 768, 3072, 6),
    "4 gated blocks": lambda: blocks(2048, 256, 1024, 4, gated=True),
    "5 blocks with dropout": lambda: blocks(3000, 160, 640, 5, after="dropout"),
    "5 gated blocks with dropout": lambda: blocks(3000, 160, 448, 5, gated=True, after="dropout"),
    "5 blocks with layer norm": lambda: blocks(3000, 160, 640, 5, after="layer norm"),
    "5 blocks with batch norm": lambda: blocks(3000, 160, 640, 5, after="batch norm"),
    "5 blocks with response norm": lambda: blocks(3000, 160, 640, 5, after="response norm"),
    "7 blocks in conds": lambda: in_conds(2500, 144, 576, 7),
    "7 blocks in a loop": lambda: in_a_loop(2500, 144, 576, 7),
    "7 blocks under an eager tape": lambda: blocks(2500, 144, 576, 7),
    "6 convolutions": lambda: convolutions(4, 56, 64, 6),
    "Dense(512), inference": lambda: (
        keras.layers.Dense(512, "gelu"),
        tf.constant(data.array(2048 * 512, "float32").reshape(2048, 512)),
    ),
    "BERT": lambda: from_hub("BertBackbone", text(16, segments=True), num_heads=2, **TEXT),
    "GPT-2": lambda: from_hub("GPT2Backbone", text(16), num_heads=2, **TEXT),
    "ViT": lambda: from_hub(
        "ViTBackbone",
        tf.ones([16, 88, 88, 3]),
        image_shape=(88, 88, 3),
        patch_size=8,
        num_heads=2,
        mlp_dim=512,
        **SMALL,
    ),
    "T5": lambda: from_hub(
        "T5Backbone", text(8, "encoder_", "decoder_"), num_heads=2, activation="gelu", **TEXT
    ),
    "Gemma": lambda: from_hub(
        "GemmaBackbone",
        text(16),
        num_query_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        **TEXT | {"intermediate_dim": 1024},
    ),
    "DistilBERT": lambda: from_hub("distilbert/distilbert-base-uncased", text(4)),
    "distilgpt2": lambda: from_hub("distilbert/distilgpt2", text(4)),
    "ViT-base": lambda: from_hub("google/vit-base-patch16-224", tf.ones([2, 224, 224, 3])),
}


def activation(who: str) -> contextlib.AbstractContextManager[Any]:
    """Changes what `tf.nn.gelu` is, and so what Keras's GELU is."""
    if who == "relu":
        return mock.patch.object(tf.nn, "gelu", lambda x, approximate=False: tf.nn.relu(x))
    return tf_gelu.patch() if who == "ours" else contextlib.nullcontext()


def _untraced(how: str, model: str, policy: str, batch_factor: int) -> Work:
    keras.mixed_precision.set_global_policy(policy)
    keras.utils.set_random_seed(0)
    if model == "differential equation":
        return compiled(pinn.Solver(keras.activations.gelu).step, how)
    network, inputs = MODELS[model]()
    inputs = tf.nest.map_structure(lambda x: tf.repeat(x, batch_factor, 0), inputs)
    if "eager tape" in model:
        forward = tf.function(network, jit_compile=how == "xla", autograph=False)
        return compiled(_training(network, forward), "eager", inputs)
    return compiled(network if "inference" in model else _training(network, network), how, inputs)


def step(who: str, how: str, model: str, policy: str, batch_factor: int = 1) -> Work:
    work = _untraced(how, model, policy, batch_factor)
    with activation(who):
        work()  # a function keeps the GELU that it was traced with
    return work


def _training(network: Any, forward: Callable[[Any], Any]) -> Callable[[Any], None]:
    def train(inputs: Any) -> None:
        with tf.GradientTape() as tape:
            outputs = tf.nest.flatten(forward(inputs))
            loss = sum(tf.reduce_mean(tf.square(tf.cast(y, tf.float32))) for y in outputs)
        weights = network.trainable_variables
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            if isinstance(gradient, tf.IndexedSlices):
                weight.value.scatter_sub(tf.scalar_mul(1e-6, gradient))
            else:
                weight.assign_sub(1e-6 * gradient)

    return train


def first_step_seconds(who: str, how: str, model: str, policy: str) -> float:
    """Tracing, compiling and running, in a process that has compiled one step with ReLU."""
    step("relu", how, "3 narrow blocks", policy)
    work = _untraced(how, model, policy, 1)
    with activation(who):
        return measure.first_time(work)


def peak_bytes(how: str, model: str, policy: str) -> dict[str, int]:
    return peaks({who: step(who, how, model, policy) for who in CONTENDERS}, "CPU:0")


def peaks(steps: dict[str, Work], device: str) -> dict[str, int]:
    """What each contender's step allocates at its peak, beyond the weights and the input."""
    return {who: int(np.median(sizes)) for who, sizes in measure.peak_bytes(steps, device).items()}


def step_times(how: str, model: str, policy: str) -> dict[str, dict[str, float]]:
    work = {who: step(who, how, model, policy) for who in CONTENDERS}
    if model == "differential equation" and how == "graph":
        work["xla"] = step("stock", "xla", model, policy)
    return summary(measure.times(work))

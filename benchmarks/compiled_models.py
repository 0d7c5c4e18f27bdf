"""Real models at a GPU's sizes, as Keras compiles them: `train_step` with AdamW under XLA."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks import steps
from benchmarks.blocks import blocks
from benchmarks.steps import Model, from_hub, text
from benchmarks.timing import Work

keras = tf.keras

BASE = {"num_layers": 6, "num_heads": 12, "hidden_dim": 768}
TEXT = {**BASE, "vocabulary_size": 8192, "intermediate_dim": 3072}
MODELS: dict[str, Callable[[], Model]] = {
    "blocks": lambda: blocks(16384, 768, 3072, 6),
    "gated blocks": lambda: blocks(16384, 768, 2048, 6, gated=True),
    "BERT": lambda: from_hub("BertBackbone", text(128, segments=True), **TEXT),
    "GPT-2": lambda: from_hub("GPT2Backbone", text(64, length=256), **TEXT),
    "ViT": lambda: from_hub(
        "ViTBackbone",
        tf.ones([64, 224, 224, 3]),
        image_shape=(224, 224, 3),
        patch_size=16,
        mlp_dim=3072,
        **BASE,
    ),
    "ConvNeXt": lambda: (
        keras.applications.ConvNeXtTiny(include_top=False, weights=None, input_shape=(224, 224, 3)),
        tf.ones([32, 224, 224, 3]),
    ),
    "Gemma": lambda: from_hub(
        "GemmaBackbone",
        text(16, length=512),
        vocabulary_size=8192,
        num_layers=3,
        num_query_heads=8,
        num_key_value_heads=1,
        hidden_dim=2048,
        intermediate_dim=32768,
        head_dim=256,
    ),
}


@functools.lru_cache(maxsize=1)  # the contenders share the weights and the optimizer
def _built(model: str, policy: str) -> Model:
    keras.mixed_precision.set_global_policy(policy)
    keras.utils.set_random_seed(0)
    network, inputs = MODELS[model]()
    pooled = [
        keras.ops.mean(keras.ops.square(keras.ops.cast(y, "float32")), range(1, len(y.shape)))
        for y in network.outputs
    ]
    network = keras.Model(network.input, sum(pooled))
    network.compile(keras.optimizers.AdamW(1e-6), "mse")
    network.optimizer.build(network.trainable_variables)
    return network, inputs


def traced(who: str, model: str, policy: str, task: str) -> Work:
    """A step of "training" or "inference", traced for `who` but not yet compiled."""
    network, inputs = _built(model, policy)
    data = inputs, tf.zeros(len(tf.nest.flatten(inputs)[0]))
    step = network.train_step if task == "training" else network.predict_step
    function = tf.function(lambda data: step(data), jit_compile=True, autograph=False)
    with steps.activation(who):
        function.get_concrete_function(data)
    return functools.partial(function, data)


def stablehlo(who: str, model: str, policy: str, task: str) -> str:
    step: Any = traced(who, model, policy, task)
    return str(step.func.experimental_get_compiler_ir(*step.args)(stage="stablehlo"))

"""Fine-tunes pretrained DistilBERT and distilgpt2 from keras-hub, with and without tf_gelu.patch().

Needs `pip install --group models`, and downloads the weights from huggingface.co.
"""

import argparse
import contextlib
import json
import os
import time
from typing import Any

# Without these, TensorFlow keeps no count of its memory on the CPU.
os.environ.update(TF_CPU_ALLOCATOR_USE_BFC="true", TF_ENABLE_ONEDNN_OPTS="0")

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import tf_gelu

PRESETS = ["distilbert/distilbert-base-uncased", "distilbert/distilgpt2"]
BATCH, LENGTH, STEPS = 4, 128, 10
TOKENS = np.random.default_rng(0).integers(1000, 20_000, (BATCH, LENGTH), dtype=np.int32)
INPUTS = {"token_ids": tf.constant(TOKENS), "padding_mask": tf.ones(TOKENS.shape, tf.int32)}


class Run:
    """One copy of a model, learning to tell the odd rows of a fixed batch from the even ones."""

    def __init__(self, preset: str, patched: bool) -> None:
        self.backbone = keras_hub.models.Backbone.from_preset(f"hf://{preset}")
        self.head = keras.layers.Dense(2, kernel_initializer=keras.initializers.GlorotUniform(0))
        self.optimizer = keras.optimizers.SGD(1e-5)
        self.step = tf.function(self._step)
        self.losses: list[float] = []
        self.seconds = self.peak = float("inf")
        # A function keeps the GELU that it was traced with.
        with tf_gelu.patch() if patched else contextlib.nullcontext():
            with tf_gelu.count_kernels() as self.kernels:
                self.output = tf.function(self.backbone)(INPUTS).numpy()
            self.step()

    def _step(self) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits = self.head(tf.reduce_mean(self.backbone(INPUTS), 1))  # no dropout
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(BATCH) % 2, logits)
            )
        weights = self.backbone.trainable_variables + self.head.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    def timed_step(self) -> None:
        tf.config.experimental.reset_memory_stats("CPU:0")
        before, start = tf.config.experimental.get_memory_info("CPU:0"), time.perf_counter()
        self.losses.append(float(self.step()))
        self.seconds = min(self.seconds, time.perf_counter() - start)
        peak = tf.config.experimental.get_memory_info("CPU:0")["peak"] - before["current"]
        self.peak = min(self.peak, peak)


def compare(preset: str) -> dict[str, Any]:
    stock, fused = Run(preset, patched=False), Run(preset, patched=True)
    with tf_gelu.count_kernels() as kernels:
        for _ in range(STEPS):  # in turns, so that noise hits both alike
            stock.timed_step()
            fused.timed_step()

    layers = fused.backbone.num_layers
    assert not stock.kernels and fused.kernels == {"Gelu": layers}, "a GELU was not fused"
    assert kernels == {"Gelu": STEPS * layers, "GeluGrad": STEPS * layers}, "a GELU was not fused"
    difference = np.abs(fused.output - stock.output).max() / np.abs(stock.output).max()
    assert difference < 1e-4, "the outputs differ"
    np.testing.assert_allclose(fused.losses, stock.losses, rtol=1e-3)
    return {
        "model": preset.split("/")[1],
        "fused layers": layers,
        "output difference": float(difference),
        "loss difference": float(np.abs(np.subtract(fused.losses, stock.losses)).max()),
        "first and last loss": [fused.losses[0], fused.losses[-1]],
        "seconds": {"stock": stock.seconds, "ours_graph": fused.seconds},
        "bytes": {"stock": stock.peak, "ours_graph": fused.peak},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--store", action="store_true", help="keep the figures in docs/results.json"
    )
    store = parser.parse_args().store
    with tf.device("CPU"):
        rows = [compare(preset) for preset in PRESETS]
    print(json.dumps(rows, indent=2))
    if store:
        from benchmarks import results

        results.store("pretrained", rows)

"""Fine-tunes pretrained models from keras-hub with and without tf_gelu.patch(), and compares them.

Needs `pip install --group models`, and downloads the weights from huggingface.co.
"""

import contextlib
from typing import Any

import keras
import keras_hub
import numpy as np

import tf_gelu

TOKENS = np.random.default_rng(0).integers(1000, 20_000, (4, 128), dtype=np.int32)
TEXT = {"token_ids": TOKENS, "padding_mask": np.ones_like(TOKENS)}
PRESETS = ["distilbert/distilbert-base-uncased", "distilbert/distilgpt2"]


def fine_tune(preset: str, patched: bool) -> tuple[np.ndarray, Any]:
    """Teaches a model to tell the odd rows of a batch from the even ones. Returns its losses."""
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.Backbone.from_preset(f"hf://{preset}")
    pooled = keras.layers.GlobalAveragePooling1D()(backbone.output)
    model = keras.Model(backbone.input, keras.layers.Dense(1)(pooled))
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1e-5), loss, jit_compile=False)  # XLA would run no kernels
    with tf_gelu.patch() if patched else contextlib.nullcontext(), tf_gelu.count_kernels() as ran:
        history = model.fit(TEXT, np.arange(4) % 2, epochs=5, shuffle=False, verbose=0)
    return np.array(history.history["loss"]), ran


if __name__ == "__main__":
    for preset in PRESETS:
        (stock, _), (ours, ran) = (fine_tune(preset, patched) for patched in (False, True))
        print(f"{preset}: the losses differ by {np.abs(ours - stock).max():.0e}; ran {dict(ran)}")

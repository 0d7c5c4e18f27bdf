"""A training script that knows nothing of tf_gelu. It needs `pip install keras-hub`.

Run it with `python -m tf_gelu run examples/bert.py`.
"""

import keras
import keras_hub
import numpy as np

backbone = keras_hub.models.BertBackbone(
    vocabulary_size=100, num_layers=4, num_heads=2, hidden_dim=64, intermediate_dim=256
)
model = keras_hub.models.BertTextClassifier(backbone, num_classes=2, preprocessor=None)
model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(True), jit_compile=False)

tokens = np.random.default_rng(0).integers(100, size=(64, 16))
inputs = {"token_ids": tokens, "segment_ids": 0 * tokens, "padding_mask": tokens >= 0}
model.fit(inputs, tokens[:, 0] % 2)

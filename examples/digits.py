"""Trains one model on scikit-learn's handwritten digits twice: with tf_gelu.GELU and stock GELU."""

import time

import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tf_gelu

keras = tf.keras
ACTIVATIONS = {"tf_gelu.GELU": tf_gelu.GELU, "stock GELU": lambda: keras.layers.Activation("gelu")}


def build(activation: str) -> tf.keras.Model:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(64, 3, padding="same"),
            ACTIVATIONS[activation](),
            keras.layers.Conv2D(32, 1),
            ACTIVATIONS[activation](),
            keras.layers.Flatten(),
            keras.layers.Dense(10),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(5e-3), loss, metrics=["accuracy"])
    return model


def main() -> dict[str, float]:
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype("float32")
    x, x_test, y, y_test = train_test_split(images, digits.target, train_size=1280, random_state=0)
    models = {name: build(name) for name in ACTIVATIONS}
    for model in models.values():
        model.fit(x, y, batch_size=128, epochs=20, shuffle=False, verbose=0)
    accuracy = {
        name: model.evaluate(x_test, y_test, verbose=0)[1] for name, model in models.items()
    }

    seconds = dict.fromkeys(models, float("inf"))
    for _ in range(50):  # in turns, so that noise hits both alike
        for name, model in models.items():
            start = time.perf_counter()
            model.train_on_batch(x[:128], y[:128])
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    for name in models:
        print(
            f"{name:13} test accuracy {accuracy[name]:.1%}, step time {seconds[name] * 1e3:.2f} ms"
        )
    return accuracy


if __name__ == "__main__":
    main()

"""The calls and training steps of TensorFlow, on a GPU."""

import functools
from typing import Any

import tensorflow as tf

from benchmarks import kernels, steps
from benchmarks.timing import Work, burst

BATCH_FACTOR = 32  # the models' batches are this many times those on a CPU


def _waited_for(work: Work) -> Work:
    if not tf.config.list_logical_devices("GPU"):
        raise RuntimeError("TensorFlow sees no GPU. It needs `pip install 'tensorflow[and-cuda]'`.")
    return burst(work, lambda _: tf.test.experimental.sync_devices())


@functools.lru_cache(maxsize=2)
def _normal(size: int, dtype: str, seed: int) -> tf.Tensor:
    return tf.cast(tf.random.stateless_normal([size], [seed, 0]), dtype)


def kernel(who: str, how: str, form: str, dtype: str, backward: bool, size: int) -> Work:
    operands = [_normal(size, dtype, seed) for seed in range(1 + backward)]
    return _waited_for(kernels.call(who, how, form, *operands))


@functools.lru_cache(maxsize=3)  # peak_bytes reuses what has been compiled for timing
def _step(who: str, how: str, model: str, policy: str) -> Work:
    return steps.step(who, how, model, policy, BATCH_FACTOR)


def step(who: str, how: str, model: str, policy: str) -> Work:
    return _waited_for(_step(who, how, model, policy))


def peak_bytes(**cell: Any) -> dict[str, int]:
    work = {who: _step(who, cell["how"], cell["model"], cell["policy"]) for who in steps.CONTENDERS}
    return steps.peaks(work, "GPU:0")

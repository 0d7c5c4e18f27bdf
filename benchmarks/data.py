"""The same inputs for every contender."""

import functools

import ml_dtypes  # noqa: F401  (gives numpy its bfloat16)
import numpy as np

# Each makes `size` numbers from a random generator.
INPUTS = {
    "normal": lambda random, size: random.standard_normal(size),
    # Like the activations in the layers of DistilBERT and distilgpt2 that have the longest tails.
    "trained": lambda random, size: -1.5 + 1.1 * random.standard_t(5, size),
    "wide": lambda random, size: 5 * random.standard_normal(size),
    "all in the tail": lambda random, size: random.uniform(-13, -8, size),
    "subnormal": lambda random, size: 1e-40 * random.standard_normal(size),
    "huge": lambda random, size: 1e30 * random.standard_normal(size),
    "nan": lambda random, size: np.full(size, np.nan),
}


@functools.lru_cache(maxsize=3)
def array(size: int, dtype: str, inputs: str = "normal", seed: int = 0) -> np.ndarray:
    if inputs == "ramp":
        return np.linspace(-14, 6, size).astype(dtype)
    return INPUTS[inputs](np.random.default_rng(seed), size).astype(dtype)


def fused_operands(op: str, dtype: str, size: int, columns: int) -> list[np.ndarray]:
    """The upstream gradient and the two operands."""
    g, a, b = (array(size, dtype, seed=seed).reshape(-1, columns) for seed in range(3))
    return [g, a, b if op == "geglu" else b[0]]

"""The same inputs for every contender."""

import functools

import ml_dtypes  # noqa: F401  (gives numpy its bfloat16)
import numpy as np

INPUTS = {"normal": 1.0, "wide": 5.0, "subnormal": 1e-40, "huge": 1e30, "nan": np.nan}
COLUMNS = 3072  # of the operands of geglu and bias_gelu


@functools.lru_cache(maxsize=3)
def array(size: int, dtype: str, inputs: str = "normal", seed: int = 0) -> np.ndarray:
    if inputs == "ramp":
        return np.linspace(-14, 6, size).astype(dtype)
    return (np.random.default_rng(seed).standard_normal(size) * INPUTS[inputs]).astype(dtype)


def fused_operands(op: str, dtype: str, size: int) -> list[np.ndarray]:
    """The upstream gradient and the two operands."""
    g, a, b = (array(size, dtype, seed=seed).reshape(-1, COLUMNS) for seed in range(3))
    return [g, a, b if op == "geglu" else b[0]]

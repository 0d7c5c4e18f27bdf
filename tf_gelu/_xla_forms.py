"""The forms as XLA gets them. It fuses them into one loop, so they can afford to keep the tail."""

import functools

import tensorflow as tf
from tensorflow import Tensor

from tf_gelu._coefficients import MILLS_RATIO
from tf_gelu._forms import INVERSE_SQRT_2_PI, Form, Logistic, at_least


class XlaForm:
    def __init__(self, form: Form) -> None:
        self.form, self.curvature = form, form.curvature

    def _cdf(self, x, log, inverse):
        if isinstance(self.form, Logistic):
            z, dz = self.form.argument(x)
            odds = tf.exp(-log - z)
            cdf = 1 / (inverse + odds)
            return cdf, (dz * cdf) * (odds * cdf)
        gaussian = tf.exp(log - 0.5 * x * x)
        center, *coefficients = MILLS_RATIO[x.dtype.name]
        u = 1 / (tf.where(x < 0, -x, x) + 4)  # tf.abs has the wrong gradient at 0
        tail = gaussian * (u * _polynomial(coefficients, u - center))
        return tf.where(x < 0, tail, 1 - tail), gaussian * INVERSE_SQRT_2_PI

    def _scale(self, x):
        log = tf.constant(48 if x.dtype == tf.float32 else 128, x.dtype)
        return tf.where(x < -8, log, 0), tf.where(x < -8, tf.exp(-log), 1)

    def value(self, x: Tensor) -> Tensor:
        bounded, (log, inverse) = at_least(x, -self.form.limit(x)), self._scale(x)
        return (bounded * inverse) * self._cdf(bounded, log, inverse)[0]

    def slope(self, x: Tensor) -> Tensor:
        (log, inverse), x = self._scale(x), self.form.clip(x)
        cdf, density = self._cdf(x, log, inverse)
        return (cdf + x * density) * inverse


def _polynomial(coefficients: list[float], t: Tensor) -> Tensor:
    """Lowest power first. A long one is split into even and odd powers, which run in parallel."""
    if len(coefficients) > 8:
        return _polynomial(coefficients[::2], t * t) + t * _polynomial(coefficients[1::2], t * t)
    return functools.reduce(lambda total, c: total * t + c, reversed(coefficients))

"""The forms as XLA gets them. It fuses them into one loop, so they can afford to keep the tail.

As in the kernels, with a = |x|, the value is max(x, 0) - a F(-a), and the slope is D or 1 - D,
where D is the slope at -a. F(-a) underflows before these do, so it is scaled by a power of two.
"""

import functools
import math

import tensorflow as tf
from tensorflow import Tensor

from tf_gelu._coefficients import EXP2, MILLS_RATIO
from tf_gelu._forms import INVERSE_SQRT_2_PI, Form, Logistic, at_most
from tf_gelu._runtime import has_gpu

LOG2_E = 1 / math.log(2)


class XlaForm:
    _rate = LOG2_E  # what `_exp` wants its argument multiplied by

    def __init__(self, form: Form) -> None:
        self.form, self.curvature = form, form.curvature

    def value(self, x: Tensor) -> Tensor:
        a = _clamped_abs(x, self.form.limit(x))
        # The Neg keeps Grappler from moving the last factor onto `a`, where it would underflow.
        negated = -self._tail(a, times=a)[0]
        return tf.maximum(x, 0) + negated * 2.0 ** -_scale_exponent(x)

    def slope(self, x: Tensor) -> Tensor:
        # With the value's limit, XLA would share its steps and keep them for the backward pass.
        a = _clamped_abs(x, self.form.limit(x) - 2**-10)
        tail, density = self._tail(a, times=1.0)
        on_the_left = (tail - a * density) * 2.0 ** -_scale_exponent(x)
        return tf.where(x < 0, on_the_left, 1 - on_the_left)

    def narrow(self, result: Tensor, dtype: tf.DType) -> Tensor:
        return tf.cast(result, dtype)

    def _tail(self, a: Tensor, times: Tensor | float) -> tuple[Tensor, Tensor]:
        """`times` F(-a) and, if `times` is 1, the density at a. Both are scaled."""
        scale = _scale_exponent(a)
        if isinstance(self.form, Logistic):
            linear, cubic = self.form.linear * self._rate, self.form.cubic * self._rate
            odds = self._exp(a * (linear + cubic * (a * a)) if cubic else a * linear, -scale)
            tail = times / (2.0**-scale + odds)
            return tail, (self.form.argument(a)[1] * tail) * (odds * tail)
        gaussian = self._exp(a * a * (-self._rate / 2), scale)
        center, *coefficients = MILLS_RATIO[a.dtype.name]
        v = 4 / (a + 4)
        ratio = v * (0.5 + (1 - v) * _polynomial(coefficients, (1 - center) - v))
        return (times * gaussian) * ratio, gaussian * INVERSE_SQRT_2_PI

    def _exp(self, x: Tensor, shift: int) -> Tensor:
        """2^(x + shift), which must be a normal number. Knowing that, this beats `tf.exp`."""
        integers, bias, fraction_bits = (
            (tf.int32, 127, 23) if x.dtype == tf.float32 else (tf.int64, 1023, 52)
        )
        whole = tf.floor(x)
        exponent = tf.cast(tf.cast(whole, tf.int32), integers) + (bias + shift)
        power = tf.bitcast(exponent * (1 << fraction_bits), x.dtype, name="power_of_two")
        return power * _polynomial(EXP2[x.dtype.name], x - whole)


class _SixteenBitsOnGpu(XlaForm):
    """A GPU has an instruction for the exponential, and 16-bit results can spare what it loses."""

    _rate = 1.0

    def narrow(self, result: Tensor, dtype: tf.DType) -> Tensor:
        """XLA would skip a bare cast for a float32 reader, and store twice the bytes."""
        return -tf.cast(-result, dtype)

    def _exp(self, x: Tensor, shift: int) -> Tensor:
        return tf.exp(x + shift * math.log(2))


def xla_form(form: Form, dtype: tf.DType) -> XlaForm:
    """Both kinds are right on any device. A graph does not yet know the one that will run it."""
    return _SixteenBitsOnGpu(form) if dtype.size == 2 and has_gpu() else XlaForm(form)


def _clamped_abs(x: Tensor, limit: float) -> Tensor:
    # A process without tf_gelu differentiates these ops, and tf.abs would give it 0 at 0.
    return at_most(tf.where(x < 0, -x, x), limit)


def _scale_exponent(x: Tensor) -> int:
    return 64 if x.dtype == tf.float32 else 256


def _polynomial(coefficients: list[float], t: Tensor) -> Tensor:
    """Lowest power first. A long one is split into even and odd powers, which run in parallel."""
    if len(coefficients) > 8:
        return _polynomial(coefficients[::2], t * t) + t * _polynomial(coefficients[1::2], t * t)
    return functools.reduce(lambda total, c: total * t + c, reversed(coefficients))

"""The forms as XLA gets them. It fuses them into one loop, so they can afford to keep the tail.

As in the kernels, with a = |x|, the value is max(x, 0) - a F(-a). The derivative is D or 1 - D,
where D is the one at -a. F(-a) underflows before these do, so it is scaled by a power of two.

On 16-bit types a GPU has time for only about 37 instructions per element, and XLA does not fuse a
multiplication with an addition there. So those types get shorter formulas.
"""

import functools
import math

import tensorflow as tf
from tensorflow import Tensor

from tf_gelu._formulas.coefficients import EXP2, LOG_TAIL, MILLS_RATIO, SHORT_EXP2
from tf_gelu._formulas.plain import INVERSE_SQRT_2_PI, Form, Logistic, at_most

LOG2_E = 1 / math.log(2)


class XlaForm:
    """The formulas for results of `dtype`. They compute in float32 or float64."""

    def __init__(self, form: Form, dtype: tf.DType) -> None:
        self.form, self.second_derivative = form, form.second_derivative
        self._sixteen_bits = dtype.size == 2
        # ONNX Runtime takes a float64 constant for zero if it would be zero in float32.
        self._scale = 126 if dtype == tf.float64 else 64

    def value(self, x: Tensor) -> Tensor:
        a = self._clamped_abs(x)
        if isinstance(self.form, Logistic):
            tail = a / (2.0**-self._scale + self._odds(self.form, a, short=self._sixteen_bits))
        elif self._sixteen_bits:
            tail = a * self._short_normal_tail(a)
        else:
            tail = (a * self._gaussian(a)) * _tail_over_gaussian(a)
        # The Neg keeps Grappler from moving the last factor onto `a`, where it would underflow.
        y = tf.maximum(x, 0) + -tail * 2.0**-self._scale
        # This Select changes no result. Without it, if a sum follows, XLA on a CPU hands both the
        # sum and the arithmetic to a library, and fills a whole tensor for each coefficient.
        return tf.where(x < -self.form.limit(x), tf.zeros([], x.dtype), y)

    def derivative(self, x: Tensor) -> Tensor:
        a = self._clamped_abs(x)
        if isinstance(self.form, Logistic):
            # F(a) is 1 - F(-a), and not odds * tail: if the odds are read twice, XLA on a CPU
            # stores them in a loop of their own.
            tail = 1 / (2.0**-self._scale + self._odds(self.form, a))
            density = (self.form.argument(a)[1] * tail) * (1 - tail * 2.0**-self._scale)
        else:
            gaussian, short = self._gaussian(a), self._sixteen_bits
            tail = self._short_normal_tail(a) if short else gaussian * _tail_over_gaussian(a)
            density = gaussian * INVERSE_SQRT_2_PI
        on_the_left = (tail - a * density) * 2.0**-self._scale
        # Two derivatives of the quick form lie 1e-7 below a rounding boundary of float16. This
        # keeps them there on a GPU, whose division errs by up to 2 ULP.
        one = 1 - 2.0**-24 if self._sixteen_bits else 1
        return tf.where(x < 0, on_the_left, one - on_the_left)

    def _clamped_abs(self, x: Tensor) -> Tensor:
        # A process without tf_gelu differentiates these ops, and tf.abs would give it 0 at 0.
        return at_most(tf.maximum(x, -x), self.form.limit(x))

    def _odds(self, form: Logistic, a: Tensor, short: bool = False) -> Tensor:
        """F(a) / F(-a), scaled down."""
        linear, cubic = form.linear * LOG2_E, form.cubic * LOG2_E
        return _exp2(a * (linear + cubic * (a * a)) if cubic else a * linear, -self._scale, short)

    def _gaussian(self, a: Tensor) -> Tensor:
        return _exp2(a * a * (-LOG2_E / 2), self._scale)

    def _short_normal_tail(self, a: Tensor) -> Tensor:
        """Phi(-a), scaled up, and accurate enough for 16 bits."""
        return _exp2(a * _polynomial(LOG_TAIL, a), self._scale - 1)


def _tail_over_gaussian(a: Tensor) -> Tensor:
    """Phi(-a) / exp(-a^2 / 2), which is the Mills ratio over sqrt(2 pi)."""
    center, *coefficients = MILLS_RATIO[a.dtype.name]
    v = 4 / (a + 4)
    return v * (0.5 + (1 - v) * _polynomial(coefficients, (1 - center) - v))


def _exp2(x: Tensor, shift: int, short: bool = False) -> Tensor:
    """2^(x + shift), which must be a normal number.

    Knowing that, this beats `tf.exp` on a CPU. On a GPU it has the same error as on a CPU.
    """
    integers, bias, fraction_bits = (
        (tf.int32, 127, 23) if x.dtype == tf.float32 else (tf.int64, 1023, 52)
    )
    whole = tf.math.rint(x)  # tf.floor takes twenty times as long to compile
    # This sum has the exponent in its lowest bits, and the product shifts all others out.
    exponent = tf.bitcast(whole + (2.0**fraction_bits + bias + shift), integers, name="low_bits")
    power = tf.bitcast(
        exponent * integers.as_numpy_dtype(1 << fraction_bits), x.dtype, name="power_of_two"
    )
    return power * _polynomial(SHORT_EXP2 if short else EXP2[x.dtype.name], x - whole)


def _polynomial(coefficients: list[float], t: Tensor) -> Tensor:
    """Lowest power first. A long one is split into even and odd powers, which run in parallel."""
    if len(coefficients) > 8:
        square = t * t
        return _polynomial(coefficients[::2], square) + t * _polynomial(coefficients[1::2], square)
    return functools.reduce(lambda total, c: total * t + c, reversed(coefficients))

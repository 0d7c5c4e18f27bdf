"""Each form, x * F(x), and its derivatives in stock ops on float32 or float64."""

import abc
import dataclasses
import functools
import math

import tensorflow as tf

from tf_gelu._coefficients import MILLS_RATIO

PEAK = 1 / math.sqrt(2 * math.pi)


class Lift:
    """F(x) underflows before x * F(x) does, so in the far tail it is carried times exp(log)."""

    def __init__(self, x: tf.Tensor) -> None:
        log = tf.constant(48 if x.dtype == tf.float32 else 128, x.dtype)
        far = x < -8
        self.log = tf.where(far, log, 0)
        self.undo = tf.where(far, tf.exp(-log), 1)


class Form(abc.ABC):
    """A distribution function F."""

    limits: tuple[float, float]  # for float32 and float64: beyond them the tail rounds to zero

    @abc.abstractmethod
    def lifted(self, x: tf.Tensor, lift: Lift, for_xla: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """F(x) from the lower limit up, and F'(x) within the limits, both lifted."""

    @abc.abstractmethod
    def derivative(self, x: tf.Tensor, order: int) -> tf.Tensor:
        """The second or third derivative of x * F(x), within the limits."""

    @abc.abstractmethod
    def plain(self, x: tf.Tensor) -> tf.Tensor:
        """x * F(x) in the fewest ops. TFLite finds its builtin GELU by this very spelling."""

    def value(self, x: tf.Tensor, for_xla: bool) -> tf.Tensor:
        bounded = tf.maximum(x, -self._limit(x))  # or minus infinity would give NaN
        if not for_xla:
            return self.plain(bounded)
        lift = Lift(x)
        cdf, _ = self.lifted(bounded, lift, for_xla)
        return (bounded * lift.undo) * cdf

    def slope(self, x: tf.Tensor, for_xla: bool) -> tf.Tensor:
        lift, x = Lift(x), self._clip(x)
        cdf, density = self.lifted(x, lift, for_xla)
        return (cdf + x * density) * lift.undo

    def higher(self, x: tf.Tensor, order: int) -> tf.Tensor:
        return self.derivative(self._clip(x), order)

    def _limit(self, x: tf.Tensor) -> float:
        return self.limits[x.dtype == tf.float64]

    def _clip(self, x: tf.Tensor) -> tf.Tensor:
        limit = self._limit(x)  # the XLA of TensorFlow 2.19 loses a NaN in minimum(maximum())
        return -tf.maximum(-tf.maximum(x, -limit), -limit)


def _polynomial(coefficients: list[float], t: tf.Tensor) -> tf.Tensor:
    """Lowest power first. A long one runs as even and odd halves, which shortens the wait."""
    if len(coefficients) > 8:
        return _polynomial(coefficients[::2], t * t) + t * _polynomial(coefficients[1::2], t * t)
    return functools.reduce(lambda total, c: total * t + c, reversed(coefficients))


class Exact(Form):
    limits = (15.0, 39.0)

    def lifted(self, x: tf.Tensor, lift: Lift, for_xla: bool) -> tuple[tf.Tensor, tf.Tensor]:
        gaussian = tf.exp(lift.log - 0.5 * x * x)
        if not for_xla:
            return 0.5 * tf.math.erfc(x * -math.sqrt(0.5)) / lift.undo, gaussian * PEAK
        # More ops than erfc, but less work once they are fused.
        center, *coefficients = MILLS_RATIO[x.dtype.name]
        u = 1 / (tf.where(x < 0, -x, x) + 4)  # tf.abs has the wrong gradient at 0
        tail = gaussian * (u * _polynomial(coefficients, u - center))
        return tf.where(x < 0, tail, 1 - tail), gaussian * PEAK

    def derivative(self, x: tf.Tensor, order: int) -> tf.Tensor:
        square = x * x
        return tf.exp(-0.5 * square) * PEAK * (2 - square if order == 2 else x * (square - 4))

    def plain(self, x: tf.Tensor) -> tf.Tensor:
        return 0.5 * x * tf.math.erfc(-x * math.sqrt(0.5))


@dataclasses.dataclass
class Logistic(Form):
    """F(x) = sigmoid(z), where z = linear * x + cubic * x^3."""

    linear: float
    cubic: float
    limits: tuple[float, float]

    def _z(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | float]:
        """z and z'."""
        if not self.cubic:
            return x * self.linear, self.linear
        square = x * x
        return x * (self.linear + self.cubic * square), self.linear + 3 * self.cubic * square

    def lifted(self, x: tf.Tensor, lift: Lift, for_xla: bool) -> tuple[tf.Tensor, tf.Tensor]:
        z, dz = self._z(x)
        odds = tf.exp(-lift.log - z)
        cdf = 1 / (lift.undo + odds)
        return cdf, (dz * cdf) * (odds * cdf)

    def derivative(self, x: tf.Tensor, order: int) -> tf.Tensor:
        z, dz = self._z(x)
        bell, tilt, ddz = tf.sigmoid(z) * tf.sigmoid(-z), tf.tanh(0.5 * z), 6 * self.cubic * x
        second = ddz - tilt * dz * dz  # F'' / bell
        if order == 2:
            return bell * (2 * dz + x * second)
        third = 6 * self.cubic - 3 * tilt * dz * ddz + (1 - 6 * bell) * dz * dz * dz
        return bell * (3 * second + x * third)

    def plain(self, x: tf.Tensor) -> tf.Tensor:
        if not self.cubic:
            return x * tf.sigmoid(x * self.linear)
        inner = x + self.cubic / self.linear * tf.pow(x, 3)
        return 0.5 * x * (1 + tf.tanh(self.linear / 2 * inner))


FORMS: dict[str, Form] = {
    "none": Exact(),
    "tanh": Logistic(4 * PEAK, 4 * PEAK * 0.044715, (11.5, 22.0)),
    "quick": Logistic(1.702, 0.0, (66.0, 445.0)),
}

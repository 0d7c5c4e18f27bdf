"""Each form, x * F(x), and its derivatives in stock ops on float32 or float64."""

import abc
import dataclasses
import math

import tensorflow as tf

from tf_gelu._coefficients import MILLS_RATIO

# The tail is carried times exp(LIFT), because F(x) underflows before x * F(x) does.
LIFT = 16.0
DROP = math.exp(-LIFT)
PEAK = 1 / math.sqrt(2 * math.pi)


class Form(abc.ABC):
    """A distribution function F with F(-x) = 1 - F(x)."""

    limits: tuple[float, float]  # for float32 and float64: beyond them the tail rounds to zero

    @abc.abstractmethod
    def tail(self, a: tf.Tensor, for_xla: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """F(-a) and F'(a) for a >= 0, lifted."""

    @abc.abstractmethod
    def derivative(self, x: tf.Tensor, order: int) -> tf.Tensor:
        """The second or third derivative of x * F(x), within the limits."""

    @abc.abstractmethod
    def plain(self, x: tf.Tensor) -> tf.Tensor:
        """x * F(x) in the fewest ops. TFLite finds its builtin GELU by this very spelling."""

    def value(self, x: tf.Tensor, for_xla: bool) -> tf.Tensor:
        if not for_xla:
            return self.plain(tf.maximum(x, -self._limit(x)))
        a = self._magnitude(x)
        tail, _ = self.tail(a, for_xla)
        # Always -DROP. Grappler would move a constant into the product, which then underflows.
        drop = tf.minimum(a, -DROP)
        return tf.where(x < 0, (a * tail) * drop, x * (1 + tail * drop))

    def slope(self, x: tf.Tensor, for_xla: bool) -> tf.Tensor:
        a = self._magnitude(x)
        tail, density = self.tail(a, for_xla)
        left = (tail - a * density) * DROP
        return tf.where(x < 0, left, 1 - left)

    def higher(self, x: tf.Tensor, order: int) -> tf.Tensor:
        limit = self._limit(x)
        return self.derivative(tf.minimum(tf.maximum(x, -limit), limit), order)

    def _limit(self, x: tf.Tensor) -> float:
        return self.limits[x.dtype == tf.float64]

    def _magnitude(self, x: tf.Tensor) -> tf.Tensor:
        # Unlike that of tf.abs, this gradient is right at 0.
        return tf.minimum(tf.where(x < 0, -x, x), self._limit(x))


class Exact(Form):
    limits = (15.0, 39.0)

    def tail(self, a: tf.Tensor, for_xla: bool) -> tuple[tf.Tensor, tf.Tensor]:
        gaussian = tf.exp(LIFT - 0.5 * (a * a))
        if not for_xla:
            return tf.math.erfc(a * math.sqrt(0.5)) * (0.5 / DROP), gaussian * PEAK
        # More ops than erfc, but less work once they are fused.
        center, *coefficients = MILLS_RATIO[a.dtype.name]
        inverse = 1 / (0.5 * a + 2)
        s = a * inverse
        polynomial = tf.math.polyval([tf.constant(c, a.dtype) for c in coefficients], s - center)
        return gaussian * inverse * (1 + s * polynomial), gaussian * PEAK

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

    def tail(self, a: tf.Tensor, for_xla: bool) -> tuple[tf.Tensor, tf.Tensor]:
        z, dz = self._z(a)
        lifted = tf.exp(LIFT - z)
        rest = 1 / (1 + lifted * DROP)
        return lifted * rest, lifted * rest * rest * dz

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

"""What each of our ops computes, in stock ops: the fallback that goes wherever TensorFlow does."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_gelu._formulas import FORMS

TYPES = {tf.float16, tf.bfloat16, tf.float32, tf.float64}


def widen(x: tf.Tensor) -> tf.Tensor:
    return x if x.dtype.size > 2 else tf.cast(x, tf.float32)


def sum_rows(x: tf.Tensor, first_axis: int = 0) -> tf.Tensor:
    """Sums the axes from `first_axis` on, except the last."""
    rank = tf.rank(x) if x.shape.rank is None else x.shape.rank
    return tf.reduce_sum(x, tf.range(first_axis, rank - 1))


def _shaped(x: tf.Tensor, like: tf.Tensor, axes: slice = slice(None)) -> tf.Tensor:
    """Makes broadcasting fail, if static shapes cannot rule it out. XLA would drop an assertion."""
    if like.shape[axes].is_fully_defined() and x.shape.is_fully_defined():
        return x
    return tf.reshape(x, tf.shape(like, tf.int64)[axes])


def compute(op: str, form: str, operands: Sequence[tf.Tensor], for_xla: bool) -> list[tf.Tensor]:
    value = functools.partial(FORMS[form].value, for_xla=for_xla)
    slope = functools.partial(FORMS[form].slope, for_xla=for_xla)
    match op, *map(widen, operands):
        case "Gelu", x:
            results = [value(x)]
        case "GeluGrad", g, x:
            results = [g * slope(x)]
        case "GeluGradGrad", h, g, x:
            results = [h * slope(x), h * (g * FORMS[form].higher(x, 2))]
        case "Geglu", x, v:
            results = [_shaped(_shaped(value(x) * v, like=v), like=x)]
        case "GegluGrad", g, x, v:
            results = [g * (v * slope(x)), g * value(x)]
        case "BiasGelu", x, b:
            results = [value(x + _shaped(b, x, slice(-1, None)))]
        case "BiasGeluGrad", g, x, b:
            backprops = g * slope(x + b)
            results = [backprops, sum_rows(backprops)]
    return [tf.cast(result, operands[0].dtype) for result in results]

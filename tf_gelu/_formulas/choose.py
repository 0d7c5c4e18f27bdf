"""Chooses the stock ops that stand for one of our ops.

A traced graph may be saved, so the choice depends on the graph alone and never on the machine.
"""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow import Tensor

from tf_gelu._formulas.barrier import barrier
from tf_gelu._formulas.plain import FORMS, Form, Guarded, widen
from tf_gelu._formulas.products import follows_product
from tf_gelu._formulas.xla import XlaForm
from tf_gelu._runtime.internals import tracing_for_xla

Tensors = Sequence[Tensor]
Formula = Form | Guarded | XlaForm
Stock = Callable[..., Tensors]  # an op's results, given a Formula and the operands


def stock_results(stock: Stock, form: str, operands: Tensors, x_index: int) -> Tensors:
    """`operands[x_index]` is what GELU is applied to. Any before it are upstream gradients."""
    x = operands[x_index]
    if tracing_for_xla():
        return _for_xla(stock, form, x.dtype, len(operands), x_index > 0)(*operands)
    if follows_product(x):  # exactly the ops of stock GELU, which runtimes fuse into the product
        return stock(FORMS[form], *operands)
    if tf.executing_eagerly() and "GPU" in x.device:  # float32 would be slower than stock GELU
        return stock(Guarded(FORMS[form]), *operands)
    return _in_float32(stock, Guarded(FORMS[form]), operands)


def _in_float32(stock: Stock, formula: Formula, operands: Tensors) -> Tensors:
    return [tf.cast(y, operands[0].dtype) for y in stock(formula, *map(widen, operands))]


@functools.cache
def _for_xla(stock: Stock, form: str, dtype: tf.DType, count: int, is_gradient: bool) -> Stock:
    """The formulas for XLA are long, so they are traced once for all layers and shapes."""

    def formula(*operands: Tensor) -> Tensors:
        results = _in_float32(stock, XlaForm(FORMS[form], dtype), operands)
        # For a bias's gradient, which is summed in float32, XLA would store a second, wide copy.
        return list(map(barrier, results)) if is_gradient and dtype.size == 2 else results

    signature = [tf.TensorSpec(None, dtype)] * count
    return tf.function(formula, input_signature=signature, autograph=False)

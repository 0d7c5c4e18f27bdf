"""Lets tf.vectorized_map and jacobians run a whole batch through one kernel."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_gelu import _private
from tf_gelu._dispatch import read_tag, run
from tf_gelu._loader import OPS
from tf_gelu._private import pfor
from tf_gelu._stock import sum_rows, widen


def _batched(op: str, form: str, batch: Any, first: int) -> Sequence[tf.Tensor]:
    """Runs `op` on the inputs of `batch` from `first` on. Each result has the batch axis."""
    has_bias = op.startswith("Bias")
    batch.stack_inputs(range(first, batch.num_inputs - has_bias))
    *arrays, last = (operand.t for operand in batch.inputs[first:])
    own_bias = has_bias and batch.inputs[-1].is_stacked
    if op != "BiasGeluGrad" and not own_bias:
        return run(op, form, *arrays, last)

    # The bias kernels know one bias, and sum its gradient over every row.
    x, bias = widen(arrays[-1]), widen(last)
    if own_bias:
        shape = tf.shape(bias)
        bias = tf.reshape(
            bias, tf.concat([shape[:1], tf.ones([tf.rank(x) - 2], shape.dtype), shape[1:]], 0)
        )
    if op == "BiasGelu":
        results = run("Gelu", form, x + bias)
    else:
        (backprops,) = run("GeluGrad", form, widen(arrays[0]), x + bias)
        results = [backprops, sum_rows(backprops, first_axis=1)]
    return [tf.cast(result, last.dtype) for result in results]


def _convert_op(batch: Any) -> list[Any]:
    form = tf.compat.as_str(batch.get_attr("approximate"))
    return [pfor.wrap(result, True) for result in _batched(batch.op_type, form, batch, 0)]


def _with_tags(convert_identity: _private.Handler) -> _private.Handler:
    def convert(batch: Any) -> Any:
        if not (tag := read_tag(batch.op)):
            return convert_identity(batch)
        op, form, results = tag
        operands = batch.inputs[results:]
        return [pfor.wrap(result, True) for result in _batched(op, form, batch, results)] + operands

    return convert


for _op in OPS:
    pfor.RegisterPFor(_op)(_convert_op)
_private.wrap_vectorizer("IdentityN", _with_tags)

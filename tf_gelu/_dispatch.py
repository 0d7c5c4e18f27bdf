"""Runs one of our ops: as its kernel when eager, and as tagged stock ops when traced.

The graph pass in cc/graph/fuse_tags.cc turns a tag back into the kernel.
"""

import os
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_gelu import _private, _runtime, _stock
from tf_gelu._formulas import FORMS
from tf_gelu._loader import OPS, library

# For each op, filled in by _gradients: (form, *operands, *upstream) -> one gradient per operand.
GRADIENTS: dict[str, Callable[..., Sequence[tf.Tensor]]] = {}

# The wrappers that take positional arguments.
_KERNELS = {op: getattr(library, op).__wrapped__ for op in OPS}


def run(op: str, form: str, *operands: tf.Tensor, name: str | None = None) -> Sequence[tf.Tensor]:
    context = _private.context()
    if context.executing_eagerly() and _runtime.has_kernels(context.device_name):
        results = _KERNELS[op](*operands, form)
        return results if isinstance(results, tuple) else (results,)

    with tf.name_scope(name or op), _private.stop_recording():
        if context.executing_eagerly():
            results = _stock.compute(op, form, operands, for_xla=False)
        else:
            results = _tagged(op, form, operands)
    _private.record_operation(op, results, operands, lambda *up: backward(op, form, operands, up))
    return list(results)


def backward(
    op: str,
    form: str,
    operands: Sequence[tf.Tensor],
    upstream: Sequence[tf.Tensor | tf.IndexedSlices],
) -> list[tf.Tensor]:
    return list(GRADIENTS[op](form, *operands, *map(tf.convert_to_tensor, upstream)))


def _xla_may_compile() -> bool:
    auto_clustering = tf.config.optimizer.get_jit() or "auto_jit" in os.getenv("TF_XLA_FLAGS", "")
    return bool(auto_clustering) or _private.in_xla_context()


def _tagged(op: str, form: str, operands: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    for_xla = _xla_may_compile()
    results = _stock.compute(op, form, operands, for_xla)
    outputs = tf.identity_n([*results, *operands], name="tag")
    tag = outputs[0].op
    _private.set_attr(tag, "_tf_gelu_op", op)
    _private.set_attr(tag, "_tf_gelu_form", form)
    _private.set_attr(tag, "_tf_gelu_for_xla", for_xla)
    _private.set_attr(tag, "_grappler_do_not_remove", True)  # tf.data runs Grappler before the pass
    return list(outputs[: len(results)])


def read_tag(node: tf.Operation) -> tuple[str, str, int] | None:
    """The op, form and number of results of an IdentityN node, if it is a well-formed tag."""
    attributes = node.node_def.attr if isinstance(node, tf.Operation) else {}
    if "_tf_gelu_op" not in attributes or "_tf_gelu_form" not in attributes:
        return None
    op, form = (
        attributes[key].s.decode(errors="replace") for key in ("_tf_gelu_op", "_tf_gelu_form")
    )
    if op not in OPS or form not in FORMS or len(node.inputs) != sum(OPS[op]):
        return None
    dtype, *others = {x.dtype for x in node.inputs}
    return (op, form, OPS[op][1]) if dtype in _stock.TYPES and not others else None

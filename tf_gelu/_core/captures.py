"""Recomputing where the backward pass is a graph of its own, as for a cond, a loop or a function.

Such a graph captures each forward tensor that it reads, and TensorFlow then stores that tensor. So
while the gradient is traced, an op that would capture y = gelu(x) reads a copy that is computed
from x, which the GELU's gradient captures anyway. recompute.py then decides when the copy runs.
"""

import functools
from typing import Any

import tensorflow as tf
from tensorflow import Graph, Operation, Tensor

from tf_gelu._core import recompute, tag
from tf_gelu._core.table import OPS
from tf_gelu._formulas.products import PRODUCTS
from tf_gelu._runtime import internals
from tf_gelu._runtime.internals import Handler, stop_recording
from tf_gelu._runtime.switches import disabled

SCOPE = "recomputed"  # a copy has the name of its original, and then this

# The ops that may read y. Any other might store it, or have a gradient that is taken with respect
# to y itself, which a copy would hide.
_READERS = PRODUCTS | recompute.READ_ONLY_SHAPE | {"Pad", "AvgPool", "MaxPool"}
_READERS |= {"Mean", "Sum", "Square", "SquaredDifference", "AddV2", "AddN", "BiasAdd"}


def _recomputable(forward: Graph) -> dict[Operation, tag.Tag | None]:
    """The tags whose outputs need not be stored, and with None the cheap ops that follow them."""
    found: dict[Operation, tag.Tag | None] = {}
    results = {result.ref() for result in forward.outputs}
    for node in forward.get_operations():
        if node.type == "Switch":  # TensorFlow 1's control flow has its own way to store tensors
            return {}
        read = node.type == "IdentityN" and tag.read(node, OPS)
        if not read or OPS[read.op].is_gradient:
            continue
        cheap, readers = recompute.cheap_ops_after(node.outputs[0], _is_cheap)
        returned = any(op.outputs[0].ref() in results for op in (node, *cheap))
        stock = all("_gradient_op_type" not in op.node_def.attr for op in (*cheap, *readers))
        if not returned and all(op.type in _READERS for op in readers) and stock:
            found |= {node: read} | dict.fromkeys(cheap)
    return found


def _is_cheap(op: Operation) -> bool:
    # XLA must know a shape when it compiles, and cannot know one that a cond or a loop has stored.
    unknown = op.type == "Reshape" and op.inputs[1].op.type != "Const"
    return op.type in recompute.CHEAP and not (unknown and internals.tracing_for_xla())


class _Copier:
    """Adds the ops of a backward graph, with copies in place of their recomputable inputs."""

    def __init__(self, forward: Graph, backward: Graph) -> None:
        self.recomputable = _recomputable(forward)
        self.copies: dict[Operation, Tensor] = {}
        self._backward = backward

    def __call__(
        self, create_op: Handler, kind: str, inputs: list[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        if kind == "Shape" and self._has_copy(inputs[0]) and not internals.tracing_for_xla():
            return _forward_shape(inputs[0], kwargs["attrs"]["out_type"].type)
        return create_op(kind, list(map(self._copy, inputs)), *args, **kwargs)

    def _has_copy(self, x: Tensor) -> bool:
        return tf.is_symbolic_tensor(x) and x.op in self.recomputable

    def _copy(self, x: Tensor) -> Tensor:
        if not self._has_copy(x):
            return x
        if x.value_index > 0:  # an operand that passes through a tag; XLA would store it twice
            return self._copy(x.op.inputs[x.value_index])
        if x.op not in self.copies:
            inputs, found = x.op.inputs, self.recomputable[x.op]
            scope = self._backward.name_scope(f"{x.op.name}/{SCOPE}/")
            with scope, tf.control_dependencies(None), tf.device(x.device), stop_recording():
                if found:
                    (copy,) = OPS[found.op].tagged(found.form, *inputs[1:])
                else:
                    copy = recompute.copy_op(x.op, inputs)
            copy.set_shape(x.shape)
            self.copies[x.op] = copy
        return self.copies[x.op]


def _forward_shape(x: Tensor, dtype: int) -> Operation:
    """The forward graph stores the shape, so that the copy need not run before the gradient.

    For higher derivatives TensorFlow traces a gradient until it stores nothing new, so this must
    give the same op each time.
    """
    for op in x.consumers():
        if op.type == "Shape" and op.outputs[0].dtype == dtype and not op.control_inputs:
            return op
    with x.graph.as_default():
        return tf.raw_ops.Shape(input=x, out_type=dtype).op


def _will_be_inlined(backward: Graph) -> bool:
    """The graph pass then sees both directions in one graph, and can fuse more of them."""
    is_call = backward.outer_graph.building_function and not backward.is_control_flow_graph
    return is_call and recompute.copies.get(None) is None and not internals.tracing_for_xla()


def _with_copies(differentiate: Handler) -> Handler:
    @functools.wraps(differentiate)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        forward, backward = kwargs.get("src_graph"), tf.compat.v1.get_default_graph()
        if forward in (None, backward) or not tf.inside_function() or _will_be_inlined(backward):
            return differentiate(*args, **kwargs)
        copier = _Copier(forward, backward)
        token = recompute.copies.set(copier.copies)
        try:
            if not copier.recomputable or "recompute" in disabled():
                return differentiate(*args, **kwargs)
            with internals.creating_ops_by(backward, copier):
                return differentiate(*args, **kwargs)
        finally:
            recompute.copies.reset(token)

    return wrapper


def install() -> None:
    internals.wrap_differentiation(_with_copies)

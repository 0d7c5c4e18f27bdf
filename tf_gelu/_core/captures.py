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

_MEASURE = {"Shape", "ShapeN", "Size", "Rank"}
# The ops that may read y. Any other might store it, or have a gradient that is taken with respect
# to y itself, which a copy would hide.
_READERS = PRODUCTS | _MEASURE | {"Pad", "AvgPool", "MaxPool"}
_READERS |= {"Mean", "Sum", "Square", "SquaredDifference", "AddV2", "AddN", "BiasAdd"}


def _recomputable(forward: Graph) -> dict[Operation, tag.Tag | None]:
    """The tags whose outputs need not be stored, and with None the cheap ops that follow them."""
    nodes, results = forward.get_operations(), {result.op for result in forward.outputs}
    found: dict[Operation, tag.Tag | None] = {}
    for node in nodes:
        read = node.type == "IdentityN" and tag.read(node, OPS)
        if read and not OPS[read.op].is_gradient:
            cheap, readers = recompute.cheap_ops_after(node.outputs[0], _is_cheap)
            if results.isdisjoint([node, *cheap]) and all(op.type in _READERS for op in readers):
                found |= {node: read} | dict.fromkeys(cheap)
    return {} if found and any(map(_has_its_own_way, nodes)) else found


def _is_cheap(op: Operation) -> bool:
    """XLA cannot know a shape or an axis that was stored, and may compile any graph later.

    It is safe to store one only where TensorFlow's own gradient of the op does so too.
    """
    if op.type not in recompute.CHEAP:
        return False
    known = all(x.op.type == "Const" for x in op.inputs if x.dtype.is_integer)
    return known or not (op.inputs[0].shape.is_fully_defined() or internals.tracing_for_xla())


def _has_its_own_way(op: Operation) -> bool:
    """A custom gradient may use any tensor of the graph, as may TensorFlow 1's control flow."""
    return op.type == "Switch" or "_gradient_op_type" in op.node_def.attr


class _Copier:
    """Adds the ops of a backward graph, with copies in place of their recomputable inputs."""

    def __init__(self, forward: Graph, backward: Graph) -> None:
        self.recomputable = _recomputable(forward)
        self.copies: dict[Operation, Tensor] = {}
        self._forward, self._backward = forward, backward

    def __call__(
        self, create_op: Handler, kind: str, inputs: list[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        if kind in _MEASURE and self._measures_forward(inputs):
            return self._in_forward_graph(kind, list(inputs), kwargs["attrs"])
        return create_op(kind, list(map(self._copy, inputs)), *args, **kwargs)

    def _has_copy(self, x: Tensor) -> bool:
        return tf.is_symbolic_tensor(x) and x.op in self.recomputable

    def _copy(self, x: Tensor) -> Tensor:
        if not self._has_copy(x):
            return x
        if x.value_index > 0:  # an operand that passes through a tag; XLA would store it twice
            return self._copy(x.op.inputs[x.value_index])
        if x.op not in self.copies:
            scope = self._backward.name_scope(f"{x.op.name}/{SCOPE}/")
            with scope, tf.control_dependencies(None), tf.device(x.device), stop_recording():
                if found := self.recomputable[x.op]:
                    (copy,) = OPS[found.op].tagged(found.form, *x.op.inputs[1:])
                else:
                    copy = recompute.copy_op(x.op, list(map(_again_if_constant, x.op.inputs)))
            copy.set_shape(x.shape)
            self.copies[x.op] = copy
        return self.copies[x.op]

    def _measures_forward(self, inputs: list[Tensor]) -> bool:
        """To take the shape of a copy, that would have to run early. XLA needs no tensor for it."""
        in_forward = all(tf.is_symbolic_tensor(x) and x.graph is self._forward for x in inputs)
        return in_forward and any(map(self._has_copy, inputs)) and not internals.tracing_for_xla()

    def _in_forward_graph(self, kind: str, inputs: list[Tensor], attributes: Any) -> Operation:
        """For higher derivatives TensorFlow traces a gradient until that stores nothing new."""
        for op in inputs[0].consumers():
            same = op.type == kind and [x.ref() for x in op.inputs] == [x.ref() for x in inputs]
            if same and all(op.node_def.attr[name] == value for name, value in attributes.items()):
                return op
        with self._forward.as_default():
            return self._forward.create_op(kind, inputs, attrs=attributes)


def _again_if_constant(x: Tensor) -> Tensor:
    return recompute.copy_op(x.op, []) if x.op.type == "Const" else x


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

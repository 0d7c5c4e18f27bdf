"""Recomputing under XLA: the backward pass is rewired to read a second copy of a GELU's output.

By the time that TensorFlow asks for the gradient of y = gelu(x), it has traced the gradients of the
layers after it. The gradient of their weights reads y, and would keep it in memory.
"""

import re
from collections.abc import Callable, Iterable

import tensorflow as tf
from tensorflow import Operation, Tensor

from tf_gelu._core import tag
from tf_gelu._formulas.barrier import barrier, ones_after
from tf_gelu._runtime.internals import (
    position,
    set_input,
    should_record_backprop,
    stop_recording,
    successors,
)
from tf_gelu._runtime.kernels import listeners
from tf_gelu._runtime.switches import disabled

# These are computed again too. Their own gradients keep any other input in memory anyway.
_CHEAP = {"Identity", "Reshape", "ExpandDims", "Squeeze", "Transpose", "Cast"}
_CHEAP |= {"Mul", "RealDiv", "Select", "SelectV2"}  # a gate, a factor or dropout
_READ_ONLY_SHAPE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike"}


def recompute(
    x: Tensor, y: Tensor, upstream: Tensor, forward: Callable[[Tensor], Tensor]
) -> Tensor:
    """Computes y = forward(x) again, where that frees it. Returns x for the gradient to use.

    XLA cannot tell that x from the forward pass's. Otherwise it would share the steps of the two
    formulas, and keep those in memory.
    """
    tagged = (tag.op_of(op.node_def) or "" for op in y.op.inputs[1].consumers())
    higher_order = should_record_backprop([y]) or any(op.endswith("Grad") for op in tagged)
    readers, cheap = _late_readers(y)
    why_not = "higher derivatives read it again" if higher_order else _why_not(y, readers, upstream)
    for listener in listeners:
        listener.on_recomputing(y, why_not)
    if why_not:  # higher derivatives are faster if they do share those steps
        return x if higher_order else x * ones_after(tf.zeros([], x.dtype))[0]

    # A gated unit reads y for one gradient, and y times the gate for another. XLA makes one loop
    # of it all only if each has its own y.
    shared, separate = (x * one for one in ones_after(upstream))
    gated = any(reader.type == "Mul" for reader in readers)
    with stop_recording():
        for reader in readers:
            again = forward(separate if gated and reader.type != "Mul" else shared)
            _rewire(reader, {y.op: again}, cheap)
    return shared


def _late_readers(y: Tensor) -> tuple[list[Operation], set[Operation]]:
    """The ops of the backward pass that read y, and the cheap ops through which they may do so."""
    readers, cheap = dict[Operation, None](), set[Operation]()
    for tensor in (pending := [y]):  # the list grows
        for op in tensor.consumers():
            if op.type in _READ_ONLY_SHAPE or op in cheap:
                continue
            # The name decides only what is worth recomputing. A wrong one changes no result.
            if re.search(r"(^|/)gradient(_tape|s)(_\d+)?/", op.name):
                readers[op] = None
            elif op.type in _CHEAP:
                cheap.add(op)
                pending.append(op.outputs[0])
    return list(readers), cheap


def _why_not(y: Tensor, readers: list[Operation], upstream: Tensor) -> str:
    """The readers may wait for `upstream` if it follows by stateless ops from what came before."""
    if "recompute" in disabled():
        return "TF_GELU_DISABLE has switched that off"
    if not tf.inside_function() or y.graph is not tf.compat.v1.get_default_graph():
        return "its gradient is traced in another graph, such as that of a cond or a loop"
    if not readers:
        return "the backward pass does not read its output"
    if upstream.op in _reachable(readers, successors):
        return "the backward pass needs its output before its gradient"
    first = min(map(position, readers))

    def later_inputs(op: Operation) -> list[Operation]:
        inputs = [*(x.op for x in op.inputs), *op.control_inputs]
        return [earlier for earlier in inputs if position(earlier) > first]

    if any(op.op_def.is_stateful for op in _reachable([upstream.op], later_inputs)):
        return "a reader of its output would have to wait for an op with state"
    return ""


def _reachable(
    start: list[Operation], neighbours: Callable[[Operation], Iterable[Operation]]
) -> set[Operation]:
    seen = set(start)
    for op in (pending := list(start)):  # the list grows
        new = set(neighbours(op)) - seen
        seen |= new
        pending += new
    return seen


def _rewire(reader: Operation, copies: dict[Operation, Tensor], cheap: set[Operation]) -> None:
    """Makes `reader` read the given copy of y, through copies of the cheap ops."""

    def copy(tensor: Tensor) -> Tensor:
        op = tensor.op
        if op in cheap and op not in copies:
            inputs = list(map(copy, op.inputs))
            attributes = {a.name: op.node_def.attr[a.name] for a in op.op_def.attr}
            with tf.device(op.device), tf.control_dependencies(op.control_inputs):
                copies[op] = op.graph.create_op(op.type, inputs, attrs=attributes).outputs[0]
        return copies.get(op, tensor)

    for index, tensor in enumerate(reader.inputs):
        if (moved := copy(tensor)) is not tensor:
            # XLA would fold the cheap ops into a matrix product, which cuBLAS then cannot run.
            could_fold = tensor.op in cheap and reader.type != "Mul"
            set_input(reader, index, barrier(moved) if could_fold else moved)

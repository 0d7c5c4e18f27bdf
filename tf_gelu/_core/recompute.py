"""Recomputing while the gradient is traced: the backward pass reads a second copy of y = gelu(x).

By the time that TensorFlow asks for the gradient of y, it has traced the gradients of the layers
after it. The gradient of their weights reads y, and would keep it in memory. Under XLA those ops
are rewired here. A backward graph of its own has a copy from captures.py, which is delayed here.
"""

import contextvars
import re
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf
from tensorflow import Operation, Tensor

from tf_gelu._core import tag
from tf_gelu._formulas.barrier import barrier, ones_after
from tf_gelu._formulas.products import PRODUCTS
from tf_gelu._runtime.internals import (
    add_control_input,
    position,
    set_input,
    should_record_backprop,
    stop_recording,
    successors,
)
from tf_gelu._runtime.kernels import listeners
from tf_gelu._runtime.switches import disabled

# These are computed again too. Their own gradients keep any other input in memory anyway.
CHEAP = {"Identity", "Reshape", "ExpandDims", "Squeeze", "Transpose", "Cast"}
CHEAP |= {"Mul", "RealDiv", "Select", "SelectV2", "Sub"}  # a gate, a factor, dropout or centering
_READ_ONLY_SHAPE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike"}
_NOT_A_GRADIENT = {"Const", "OptionalGetValue", "TensorListPopBack"}  # these are there early

# While a backward graph of its own is traced: its copy of the first output of each forward op.
copies = contextvars.ContextVar[dict[Operation, Tensor]]("copies")


def under_xla(
    x: Tensor, y: Tensor, upstream: Tensor, forward: Callable[[Tensor], Tensor]
) -> Tensor:
    """Computes y = forward(x) again, where that frees it. Returns x for the gradient to use.

    XLA cannot tell that x from the forward pass's. Otherwise it would share the steps of the two
    formulas, and keep those in memory.
    """
    original, y = y, copies.get({}).get(y.op, y)
    tagged = (tag.op_of(op.node_def) or "" for op in y.op.inputs[1].consumers())
    higher_order = should_record_backprop([y]) or any(op.endswith("Grad") for op in tagged)
    cheap, readers = _late_readers(y)
    start = "higher derivatives read it again" if higher_order else _start(y, readers, upstream)
    for listener in listeners:
        listener.on_recomputing(original, start if isinstance(start, str) else "")
    if isinstance(start, str):  # higher derivatives are faster if they do share those steps
        return x if higher_order else x * ones_after(tf.zeros([], x.dtype))[0]

    shared, separate = (x * tf.cast(one, x.dtype) for one in ones_after(start))
    with stop_recording():
        if start is upstream:
            # A gated unit reads y for one gradient, and y times the gate for another. XLA makes one
            # loop of it all only if each has its own y.
            gated = any(reader.type == "Mul" for reader in readers)
            again = [forward(separate if gated and op.type != "Mul" else shared) for op in readers]
        else:  # y comes well before the slope, and XLA would take its formula apart for the sums
            again = [barrier(forward(separate))] * len(readers)
        for reader, copy in zip(readers, again, strict=True):
            _rewire(reader, {y.op: copy}, cheap)
    return shared


def delay_copy(y: Tensor, gradient: Tensor) -> None:
    """If the backward graph has a copy of y, makes that run as late as it can."""
    if (copy := copies.get({}).get(y.op)) is not None:
        _, readers = cheap_ops_after(copy, _is_cheap)
        start = _start(copy, readers + successors(copy.op), gradient)  # all of these will wait
        if not isinstance(start, str):
            add_control_input(copy.op, start.op)


def cheap_ops_after(
    y: Tensor, is_cheap: Callable[[Operation], bool]
) -> tuple[set[Operation], list[Operation]]:
    """The cheap ops that follow y, and the other ops that read y or one of those."""
    cheap, readers = set[Operation](), dict[Operation, None]()
    for tensor in (pending := [y]):  # the list grows
        for op in tensor.consumers():
            if not is_cheap(op):
                readers[op] = None
            elif op not in cheap:
                cheap.add(op)
                pending.append(op.outputs[0])
    return cheap, list(readers)


def copy_op(op: Operation, inputs: Sequence[Tensor]) -> Tensor:
    attributes = {a.name: op.node_def.attr[a.name] for a in op.op_def.attr}
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op(op.type, list(inputs), attrs=attributes).outputs[0]


def _is_backward(op: Operation) -> bool:
    """The name decides only what is worth recomputing, and when. A wrong one changes no result."""
    return bool(re.search(r"(^|/)gradient(_tape|s)(_\d+)?/", op.name))


def _is_cheap(op: Operation) -> bool:
    return op.type in CHEAP and not _is_backward(op)


def _late_readers(y: Tensor) -> tuple[set[Operation], list[Operation]]:
    """The ops of the backward pass that read y, after the cheap ops that lie between."""
    cheap, readers = cheap_ops_after(y, _is_cheap)
    return cheap, [op for op in readers if _is_backward(op) and op.type not in _READ_ONLY_SHAPE]


def _start(y: Tensor, readers: list[Operation], latest: Tensor) -> Tensor | str:
    """What the second y should wait for, or the reason why nothing will do.

    That is `latest`, unless it needs y itself, as it does through a normalization. Then it is the
    first gradient that a reader takes.
    """
    if "recompute" in disabled():
        return "TF_GELU_DISABLE has switched that off"
    if not tf.inside_function() or y.graph is not tf.compat.v1.get_default_graph():
        return "its gradient is traced in another graph, which stores its output"
    if not readers:
        return "the backward pass does not read its output"
    after, start = _reachable(readers, successors), latest
    if latest.op in after:
        inputs = (x for reader in sorted(readers, key=position) for x in reader.inputs)
        start = next((x for x in inputs if x.op not in after and _is_gradient(x)), None)
        if start is None or not (_is_copy(y) or _layer_leads_to(start.op, y)):
            return "the backward pass reads its output before any other layer has run"
    first = min(map(position, readers))

    def later_inputs(op: Operation) -> list[Operation]:
        inputs = [*(x.op for x in op.inputs), *op.control_inputs]
        return [earlier for earlier in inputs if position(earlier) > first]

    if any(op.op_def.is_stateful for op in _reachable([start.op], later_inputs)):
        return "a reader of its output would have to wait for an op with state"
    return start


def _is_copy(y: Tensor) -> bool:
    return any(y is copy for copy in copies.get({}).values())


def _layer_leads_to(op: Operation, y: Tensor) -> bool:
    """Whether a product lies between y and `op`. Otherwise y would be freed only briefly."""
    while position(op) > position(y.op) and op.inputs:
        if op.type in PRODUCTS:
            return True
        op = max((x.op for x in op.inputs if x.op.type != "Const"), key=position, default=y.op)
    return False


def _is_gradient(x: Tensor) -> bool:
    return x.dtype.is_floating and _is_backward(x.op) and x.op.type not in _NOT_A_GRADIENT


def _reachable(
    start: list[Operation], neighbours: Callable[[Operation], Iterable[Operation]]
) -> set[Operation]:
    seen = set(start)
    for op in (pending := list(start)):  # the list grows
        new = set(neighbours(op)) - seen
        seen |= new
        pending += new
    return seen


def _rewire(reader: Operation, done: dict[Operation, Tensor], cheap: set[Operation]) -> None:
    """Makes `reader` read the copy of y in `done`, through copies of the cheap ops."""

    def copy(tensor: Tensor) -> Tensor:
        op = tensor.op
        if op in cheap and op not in done:
            inputs = list(map(copy, op.inputs))
            with tf.device(op.device), tf.control_dependencies(op.control_inputs):
                done[op] = copy_op(op, inputs)
        return done.get(op, tensor)

    for index, tensor in enumerate(reader.inputs):
        if (moved := copy(tensor)) is not tensor:
            # XLA would fold the cheap ops into a matrix product, which cuBLAS then cannot run.
            could_fold = tensor.op in cheap and reader.type != "Mul"
            set_input(reader, index, barrier(moved) if could_fold else moved)

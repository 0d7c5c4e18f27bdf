"""Adds a second copy of y = gelu(x) to the current graph, and makes the backward pass read it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Operation, Tensor

from tf_gelu._formulas.choose import xla_formulas
from tf_gelu._recompute.barriers import barrier, ones_after, why_no_barriers
from tf_gelu._recompute.nodes import SHARE_BUFFER, Read, Tagged, is_constant
from tf_gelu._runtime import internals
from tf_gelu._runtime.kernels import listeners
from tf_gelu._runtime.switches import disabled

SCOPE = "recomputed"  # the new nodes have the name of the GELU's tag, and then this


class Plan(NamedTuple):
    gelu: Tagged
    gradient: Tagged | None  # None if nothing asks for the gradient of x
    late: Sequence[Read]  # these read copies from now on
    cheap: set[Operation]  # the ops between y and those reads, which are copied too
    # The copy runs along with `gradient`, unless this names another tensor for it to wait for.
    apart_after: Tensor | None = None


def freed_per_element(late: Sequence[Read], cheap: set[Operation]) -> int:
    """The bytes that the backward pass no longer keeps, for each element of y."""
    buffers = set()
    for _, _, tensor in late:
        while tensor.op in cheap and tensor.op.type in SHARE_BUFFER:
            tensor = tensor.op.inputs[0]
        buffers.add(tensor.ref())
    return sum(buffer.deref().dtype.size for buffer in buffers)


def why_not_at_all() -> str:
    """The reason why no GELU of this process can be recomputed, if there is one."""
    if "recompute" in disabled():
        return "TF_GELU_DISABLE has switched that off"
    return why_no_barriers()


def refuse(gelu: Tagged, why_not: str) -> None:
    for listener in listeners:
        listener.on_recomputing(gelu.node, why_not, 0)


def recompute(plan: Plan) -> None:
    for listener in listeners:
        listener.on_recomputing(plan.gelu.node, "", freed_per_element(plan.late, plan.cheap))
    scope = tf.compat.v1.get_default_graph().name_scope(f"{plan.gelu.node.name}/{SCOPE}/")
    with scope, beside(plan.late[0].reader):
        if plan.gradient and plan.gradient.for_xla:
            _recompute_for_xla(plan, plan.gradient)
            return
        with tf.control_dependencies([plan.gradient.node] if plan.gradient else []):
            copy = _copies(plan, _copy_gelu(plan.gelu, plan.gelu.x))
        for reader, index, tensor in plan.late:
            internals.set_input(reader, index, copy(tensor))


def _recompute_for_xla(plan: Plan, gradient: Tagged) -> None:
    """XLA ignores control edges, and would merge a plain copy with the original.

    So the copy computes gelu(x * 1), with a 1 whose value XLA cannot know. That 1 is computed from
    the upstream gradient, so the copy cannot run before it.
    """
    x, *_ = plan.gelu.operands
    ones = ones_after(gradient.operands[0] if plan.apart_after is None else plan.apart_after)
    shared, separate = (x * tf.cast(one, x.dtype) for one in ones)
    set_x(gradient, shared)  # XLA then computes the derivative and the copy in one loop
    if plan.apart_after is not None:
        # The copy gets its own 1. It runs long before the derivative, so XLA would have to keep
        # any intermediate result that the two shared in memory.
        for_gate = for_others = _copies(plan, _copy_gelu(plan.gelu, separate))
    else:
        for_gate = for_others = _copies(plan, _copy_gelu(plan.gelu, shared))
        # A gated unit reads y in a Mul, for the gate's gradient, and y * gate in a matmul. XLA
        # makes one loop of it all only if each has its own y.
        readers = {read.reader.type for read in plan.late}
        if "Mul" in readers and len(readers) > 1:
            for_others = _copies(plan, _copy_gelu(plan.gelu, separate))

    materialized = functools.cache(lambda tensor: barrier(for_others(tensor.deref())))
    for reader, index, tensor in plan.late:
        if reader.type == "Mul":
            copy = for_gate(tensor)
        elif tensor.op in plan.cheap:  # XLA would fold these into a matmul, which cuBLAS cannot run
            copy = materialized(tensor.ref())
        else:
            copy = for_others(tensor)
        internals.set_input(reader, index, copy)


def set_x(gradient: Tagged, x: Tensor) -> None:
    """Gives another x to a gradient op under XLA: both to its formula and to its tag."""
    internals.set_input(gradient.node.inputs[0].op, gradient.op.x_index, x)
    internals.set_input(gradient.node, gradient.op.num_results + gradient.op.x_index, x)


@contextlib.contextmanager
def beside(node: Operation) -> Iterator[None]:
    """New nodes get the device of `node` and are compiled with it. No tape sees them."""
    with internals.in_context_of(node), tf.device(node.device), internals.stop_recording():
        yield


def _copy_gelu(gelu: Tagged, x: Tensor) -> Tensor:
    originals = [gelu.node, *([gelu.node.inputs[0].op] if gelu.for_xla else [])]
    with _waiting_like(originals), xla_formulas(gelu.for_xla):
        (y,) = gelu.op.tagged(gelu.form, x, *gelu.operands[1:])
    y.set_shape(gelu.result.shape)
    return y


def _copies(plan: Plan, y: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that gives the copy of a tensor, computed from this copy of y."""
    done = {plan.gelu.node: y}

    def copy(tensor: Tensor) -> Tensor:
        if (node := tensor.op) in plan.cheap and node not in done:
            done[node] = copy_cheap_op(node, list(map(copy, node.inputs)))
        return done.get(node, tensor)

    return copy


def copy_cheap_op(node: Operation, inputs: list[Tensor]) -> Tensor:
    graph = tf.compat.v1.get_default_graph()
    if node.graph is not graph:  # XLA needs shapes and axes as constants, and not as arguments
        inputs = [copy_cheap_op(x.op, []) if is_constant(x) else x for x in inputs]
        if node.type == "Reshape" and not is_constant(inputs[1]):
            sizes = [-1 if size is None else size for size in node.outputs[0].shape]
            inputs[1] = tf.constant(sizes, inputs[1].dtype)
    attributes = {a.name: node.node_def.attr[a.name] for a in node.op_def.attr}
    with _waiting_like([node]):
        (copy,) = graph.create_op(node.type, inputs, attrs=attributes).outputs
    copy.set_shape(node.outputs[0].shape)
    return copy


def _waiting_like(originals: list[Operation]) -> contextlib.AbstractContextManager[None]:
    """Gives new nodes the control inputs of `originals`, unless those ran in an earlier graph."""
    graph = tf.compat.v1.get_default_graph()
    return graph.control_dependencies(
        [earlier for node in originals if node.graph is graph for earlier in node.control_inputs]
    )

"""Recomputes where the backward pass is a graph of its own: that of a cond, a loop or a function.

TensorFlow stores each forward tensor that such a graph reads, and cannot be made to forget one. So
the gradients of the ops after a GELU are traced on stand-ins, which have only the right shapes.
Once the backward graph is finished, whatever reads their elements gets a recomputed tensor instead.

This is done for one pattern: y = gelu(x) goes through a few cheap ops into one matmul or
convolution, and nowhere else. Each of those ops is linear in y, so the gradient of y needs only
shapes, and the recomputed y can wait for it without a cycle.
"""

import contextlib
import contextvars
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow import Graph, Operation, Tensor

from tf_gelu._formulas.after_layer import LAYERS
from tf_gelu._recompute import edit, nodes, one_graph
from tf_gelu._recompute.in_place import written_in_place
from tf_gelu._recompute.nodes import Read, Refusal, Tagged
from tf_gelu._runtime import internals
from tf_gelu._runtime.internals import Handler

_LINEAR_LAYERS = {layer for layer in LAYERS if "BatchNorm" not in layer}
_locks = weakref.WeakKeyDictionary[Graph, Any]()
_within_backward_graph = contextvars.ContextVar("within_backward_graph", default=False)


def with_recomputing(differentiate: Handler) -> Handler:
    """Wraps the function by which TensorFlow traces the gradient of a graph into another."""

    @functools.wraps(differentiate)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        forward, backward = kwargs.get("src_graph"), tf.compat.v1.get_default_graph()
        if forward in (None, backward) or not tf.inside_function():
            return differentiate(*args, **kwargs)
        # The chains change nodes of the forward graph, which another thread may differentiate too.
        with _locks.setdefault(forward, threading.RLock()), contextlib.ExitStack() as stack:
            tags = nodes.tagged(forward.get_operations())
            inlined = _will_be_inlined(backward)
            gelus = [t for t in tags if not t.op.is_gradient and (t.for_xla or not inlined)]
            chains = _find_chains(gelus, forward)
            stack.callback(_within_backward_graph.reset, _within_backward_graph.set(True))
            if tags:
                stack.enter_context(internals.capturing(backward, _skip_tags(tags)))
            for chain in chains:
                stack.enter_context(chain.overriding_gradients())
            gradients = differentiate(*args, **kwargs)
        for chain in chains:
            chain.recompute()
        results = tf.nest.flatten(gradients, expand_composites=True)
        recomputed = [chain.gradient.node for chain in chains if chain.gradient and chain.late]
        one_graph.rewrite(backward, filter(tf.is_symbolic_tensor, results), recomputed)
        return gradients

    return wrapper


def _will_be_inlined(backward: Graph) -> bool:
    """Whether the graph pass will see both passes in one graph, where it can do more.

    That holds for a function that another one calls. It does not for a cond or a loop, for a call
    within the backward graph of any of those, or under XLA.
    """
    is_call = backward.outer_graph.building_function and not backward.is_control_flow_graph
    return is_call and not _within_backward_graph.get() and not internals.tracing_for_xla()


def _skip_tags(tags: list[Tagged]) -> Handler:
    """Maps each operand that comes out of a tag to the tensor that went in.

    TensorFlow makes a gradient of zeros for those outputs, and would store each operand twice.
    """
    operands = {
        y.ref(): x
        for found in tags
        for y, x in zip(found.node.outputs[found.op.num_results :], found.operands, strict=True)
    }
    return lambda tensor: operands.get(tensor.ref(), tensor)


def _find_chains(gelus: list[Tagged], forward: Graph) -> list["_Chain"]:
    if not gelus:
        return []
    # The caller may write into an argument or a result before it asks for the gradient.
    written = written_in_place(forward.get_operations(), also=[*forward.inputs, *_results(forward)])
    chains, taken = [], set[Operation]()
    for gelu in gelus:
        try:
            reads = _match(gelu, written, taken)
        except Refusal as refusal:
            edit.refuse(gelu, str(refusal))
        else:
            chains.append(_Chain(gelu, reads))
            taken.update(read.reader for read in reads)
    return chains


def _results(graph: Graph) -> list[Tensor]:
    """The outputs that the caller gets. Any after those were stored for an earlier gradient."""
    if graph.structured_outputs is None:
        return list(graph.outputs)
    return list(graph.outputs[: len(tf.nest.flatten(graph.structured_outputs, True))])


def _match(gelu: Tagged, written: set[object], taken: set[Operation]) -> list[Read]:
    """The edges from y through the cheap ops to the layer."""
    if why_not := edit.why_not_at_all():
        raise Refusal(why_not)
    chain, tensor = list[Read](), gelu.result
    while not chain or chain[-1].reader.type not in _LINEAR_LAYERS:
        reads = nodes.reads(tensor)
        if len(reads) != 1 or len(chain) > nodes.MOST_CHEAP_OPS or not _can_join(reads[0], gelu):
            raise Refusal(
                "its gradient is a graph of its own, and its output goes elsewhere than into one "
                "matmul or convolution"
            )
        chain += reads
        tensor = reads[0].reader.outputs[0]
    if any(read.reader in taken for read in chain):
        raise Refusal("recomputing another GELU needs its output")
    cheap_inputs = [x for read in chain[:-1] for x in read.reader.inputs]
    if any(x.ref() in written for x in [*gelu.operands, *cheap_inputs, chain[-1].tensor]):
        raise Refusal("something may change its input or its output in place")
    return chain


def _can_join(read: Read, gelu: Tagged) -> bool:
    """Whether a chain may go on by this edge."""
    node = read.reader
    if node.type == "StopGradient":  # no gradient reaches the GELU, so nothing else would store x
        return False
    if node.device != gelu.node.device or any(map(nodes.has_own_gradient, [node, gelu.node])):
        return False
    others = [x for x in node.inputs if x is not read.tensor and not nodes.is_constant(x)]
    if node.type == "Reshape" and others:  # the copy must be able to spell its shape
        shape = node.outputs[0].shape
        return shape.rank is not None and shape.as_list().count(None) <= 1 and 0 not in shape
    # The copy must store nothing new. A factor or a mask is stored for the op's gradient anyway.
    stores_more = node.type not in ("Mul", "RealDiv") and any(x.dtype != tf.bool for x in others)
    return node.type in _LINEAR_LAYERS or (nodes.is_cheap(read) and not stores_more)


class _Chain:
    """A GELU and the ops after it, while their gradients are traced."""

    def __init__(self, gelu: Tagged, reads: list[Read]) -> None:
        self.gelu, self.reads = gelu, reads
        self.gradient: Tagged | None = None
        self.late: list[Read] = []  # the reads of stand-ins, each with the tensor that it wants

    @contextlib.contextmanager
    def overriding_gradients(self) -> Iterator[None]:
        internals.override_gradient(self.gelu.node, self._gradient_of_gelu)
        for read in self.reads:
            internals.override_gradient(read.reader, functools.partial(self._gradient_of, read))
        try:
            yield
        finally:
            for node in [self.gelu.node, *(read.reader for read in self.reads)]:
                internals.override_gradient(node, None)

    def recompute(self) -> None:
        if self.late:
            cheap = {read.reader for read in self.reads[:-1]}
            edit.recompute(edit.Plan(self.gelu, self.gradient, self.late, cheap))

    def _gradient_of_gelu(self, node: Operation, *upstream: Tensor) -> Any:
        gradients = internals.registered_gradient(node.type)(node, *upstream)
        (self.gradient,) = nodes.tagged([gradients[self.gelu.op.num_results].op])
        return gradients

    def _gradient_of(self, read: Read, node: Operation, *upstream: Tensor) -> Any:
        """Traces a node's registered gradient on stand-ins, and notes who reads their elements."""
        stand_ins = {
            x.ref(): tf.identity(self._stand_ins[x.ref()])
            for x in [read.tensor, node.outputs[0]]
            if x.ref() in self._stand_ins
        }
        gradients = internals.registered_gradient(node.type)(
            _NodeWithStandIns(node, stand_ins), *upstream
        )
        for original, stand_in in stand_ins.items():
            self.late += [late._replace(tensor=original.deref()) for late in nodes.reads(stand_in)]
        return gradients

    @functools.cached_property
    def _stand_ins(self) -> dict[Any, Tensor]:
        """For y and each cheap op's result, a tensor of that shape which is made from x.

        Its elements are wrong. `_gradient_of` notes every read of them, for `recompute` to replace.
        """
        like = {self.gelu.result.ref(): (tensor := self.gelu.x)}
        for node, index, _ in self.reads[:-1]:
            others = [x for i, x in enumerate(node.inputs) if i != index]
            if node.type in nodes.ELEMENTWISE:
                if node.type == "Select":  # its condition may be a vector that does not broadcast
                    del others[0]
                shapes = map(tf.shape, [tensor, *others])
                tensor = tf.broadcast_to(
                    tensor, functools.reduce(tf.broadcast_dynamic_shape, shapes)
                )
                tensor.set_shape(node.outputs[0].shape)
            else:
                tensor = edit.copy_cheap_op(node, [tensor, *others])
            like[node.outputs[0].ref()] = tensor
        return like


class _NodeWithStandIns:
    """A node as a gradient function sees it, with stand-ins for some inputs and outputs."""

    def __init__(self, node: Operation, stand_ins: dict[Any, Tensor]) -> None:
        self._node = node
        self.inputs = [stand_ins.get(x.ref(), x) for x in node.inputs]
        self.outputs = [stand_ins.get(y.ref(), y) for y in node.outputs]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)
